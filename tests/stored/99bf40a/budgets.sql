BEGIN TRANSACTION;
CREATE TABLE fullsend_account_details (
	account_id VARCHAR(32) NOT NULL, 
	earlier_id VARCHAR(32), 
	warned_by VARCHAR(64), 
	PRIMARY KEY (account_id)
);
INSERT INTO "fullsend_account_details" VALUES('6e083dc2a86f7c5459802ddb750cdc93','aedd43e9a98f541cd12c2def4af9cc92',NULL);
INSERT INTO "fullsend_account_details" VALUES('c36193871e2cda55751c35f25623be6e','bb699a639734449c83eeb8f7536a0899',NULL);
INSERT INTO "fullsend_account_details" VALUES('c131a694453182fe4ab4e911da0e267b','e00d41864b06a7721da5f333f3f3ca7b',NULL);
CREATE TABLE fullsend_accounts (
	id VARCHAR(32) NOT NULL, 
	period VARCHAR(32) NOT NULL, 
	budget TEXT NOT NULL, 
	scope TEXT NOT NULL, 
	spent_nanos BIGINT NOT NULL, 
	runs BIGINT NOT NULL, 
	unknown_cost_runs BIGINT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "fullsend_accounts" VALUES('aedd43e9a98f541cd12c2def4af9cc92','52f6048b8dcd5fae04e80a9b87d0d6d2','per-pr','{"work_item": "7"}',3000000000,1,0);
INSERT INTO "fullsend_accounts" VALUES('b27d9183617e25913434bb2407350023','725e83c0b72d014f83977089b7fa1443','monthly','{"team": "web"}',6500000000,5,1);
INSERT INTO "fullsend_accounts" VALUES('f6164dd92589c270d34bd08414c07349','52f6048b8dcd5fae04e80a9b87d0d6d2','per-pr','{"work_item": "8"}',2000000000,1,0);
INSERT INTO "fullsend_accounts" VALUES('6e083dc2a86f7c5459802ddb750cdc93','52f6048b8dcd5fae04e80a9b87d0d6d2','per-pr','{"work_item": "acme/api#7"}',1000000000,1,0);
INSERT INTO "fullsend_accounts" VALUES('c36193871e2cda55751c35f25623be6e','52f6048b8dcd5fae04e80a9b87d0d6d2','per-pr','{"work_item": "acme/api#9"}',0,1,1);
INSERT INTO "fullsend_accounts" VALUES('c131a694453182fe4ab4e911da0e267b','52f6048b8dcd5fae04e80a9b87d0d6d2','per-pr','{"work_item": "acme/api#10"}',500000000,1,0);
CREATE TABLE fullsend_grants (
	id VARCHAR(32) NOT NULL, 
	account_id VARCHAR(32) NOT NULL, 
	nanos BIGINT NOT NULL, 
	runs BIGINT NOT NULL, 
	granted_at BIGINT NOT NULL, 
	granted_by TEXT NOT NULL, 
	reason TEXT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "fullsend_grants" VALUES('9981af5be957445aaf78115d980283fa','6e083dc2a86f7c5459802ddb750cdc93',5000000000,0,1798587215375,'release-bot','Release week');
CREATE TABLE fullsend_holds (
	run_id VARCHAR(64) NOT NULL, 
	account_id VARCHAR(32) NOT NULL, 
	granted_nanos BIGINT NOT NULL, 
	booked_nanos BIGINT NOT NULL, 
	unknown_cost INTEGER DEFAULT '0' NOT NULL, 
	lease_until BIGINT NOT NULL, 
	PRIMARY KEY (run_id, account_id)
);
INSERT INTO "fullsend_holds" VALUES('fs-fir-76c61396cb42','aedd43e9a98f541cd12c2def4af9cc92',5000000000,3000000000,0,0);
INSERT INTO "fullsend_holds" VALUES('fs-fir-76c61396cb42','b27d9183617e25913434bb2407350023',5000000000,3000000000,0,0);
INSERT INTO "fullsend_holds" VALUES('fs-fir-87e180356b22','f6164dd92589c270d34bd08414c07349',5000000000,2000000000,0,0);
INSERT INTO "fullsend_holds" VALUES('fs-fir-87e180356b22','b27d9183617e25913434bb2407350023',5000000000,2000000000,0,0);
INSERT INTO "fullsend_holds" VALUES('fs-out-1d14e8eb91c9','6e083dc2a86f7c5459802ddb750cdc93',5000000000,1000000000,0,0);
INSERT INTO "fullsend_holds" VALUES('fs-out-1d14e8eb91c9','b27d9183617e25913434bb2407350023',5000000000,1000000000,0,0);
INSERT INTO "fullsend_holds" VALUES('fs-sil-ce90a3e29495','c36193871e2cda55751c35f25623be6e',1500000000,0,1,1);
INSERT INTO "fullsend_holds" VALUES('fs-sil-ce90a3e29495','b27d9183617e25913434bb2407350023',1500000000,0,1,1);
INSERT INTO "fullsend_holds" VALUES('fs-kil-210d871dc97f','c131a694453182fe4ab4e911da0e267b',2000000000,500000000,0,1798587222079);
INSERT INTO "fullsend_holds" VALUES('fs-kil-210d871dc97f','b27d9183617e25913434bb2407350023',2000000000,500000000,0,1798587222079);
CREATE TABLE fullsend_revision (
	revision INTEGER NOT NULL
);
INSERT INTO "fullsend_revision" VALUES(2);
CREATE TABLE fullsend_run_labels (
	run_id TEXT NOT NULL, 
	label TEXT NOT NULL, 
	value TEXT NOT NULL
);
INSERT INTO "fullsend_run_labels" VALUES('fs-out-1d14e8eb91c9','team','web');
INSERT INTO "fullsend_run_labels" VALUES('fs-sil-ce90a3e29495','team','web');
INSERT INTO "fullsend_run_labels" VALUES('fs-kil-210d871dc97f','team','web');
CREATE TABLE fullsend_run_models (
	run_id TEXT NOT NULL, 
	model TEXT NOT NULL, 
	reported_usd DOUBLE NOT NULL, 
	estimated_usd DOUBLE NOT NULL, 
	unknown_cost BIGINT NOT NULL, 
	input_tokens DOUBLE NOT NULL, 
	cache_read_tokens DOUBLE NOT NULL
);
INSERT INTO "fullsend_run_models" VALUES('fs-out-1d14e8eb91c9','',1.0,0.0,0,0.0,0.0);
INSERT INTO "fullsend_run_models" VALUES('fs-sil-ce90a3e29495','',0.0,0.0,1,0.0,0.0);
INSERT INTO "fullsend_run_models" VALUES('fs-kil-210d871dc97f','',0.5,0.0,0,0.0,0.0);
CREATE TABLE fullsend_run_summaries (
	lease_until BIGINT NOT NULL, 
	run_id TEXT NOT NULL, 
	started_at TEXT NOT NULL, 
	agent TEXT NOT NULL, 
	work_item_id TEXT NOT NULL, 
	outcome TEXT NOT NULL, 
	stop_reason TEXT NOT NULL, 
	outer_run_id TEXT NOT NULL, 
	iterations BIGINT NOT NULL, 
	over_budget BIGINT NOT NULL, 
	needs_attention BIGINT NOT NULL, 
	reported_usd DOUBLE NOT NULL, 
	estimated_usd DOUBLE NOT NULL, 
	unknown_cost BIGINT NOT NULL, 
	input_tokens DOUBLE NOT NULL, 
	cache_read_tokens DOUBLE NOT NULL, 
	summary TEXT NOT NULL, 
	PRIMARY KEY (run_id)
);
INSERT INTO "fullsend_run_summaries" VALUES(0,'fs-out-1d14e8eb91c9','2026-12-29T23:33:34.656413Z','outer','acme/api#7','complete','verified','',1,0,0,1.0,0.0,0,0.0,0.0,'{"run_id":"fs-out-1d14e8eb91c9","started_at":"2026-12-29T23:33:34.656413Z","outcome":"complete","total_cost_usd":1.0,"spend_usd":1.0,"cost_source":"reported","ended_at":"2026-12-29T23:33:34.890960Z","trace_id":"2900389669f4ea6f1d59985c5088770b","outer_run_id":"","upstream_run":"","agent":"outer","work_item_id":"acme/api#7","labels":{"team":"web"},"stop_reason":"verified","reason":"the agent exited 0, and nothing checked its work","next_step":"","over_budget":false,"skipped":false,"imported":false,"max_cost_usd":5.0,"reserved_usd":5.0,"iterations":1,"unknown_cost_iterations":0,"mismatch_iterations":0,"num_turns":0,"tool_calls":0,"duration_seconds":0.185522198,"spent":{"tokens":0},"model":"","runtime":"","per_model_usage":{}}');
INSERT INTO "fullsend_run_summaries" VALUES(0,'fs-sil-ce90a3e29495','2026-12-29T23:33:36.038795Z','silent','acme/api#9','complete','verified','',1,0,1,0.0,0.0,1,0.0,0.0,'{"run_id":"fs-sil-ce90a3e29495","started_at":"2026-12-29T23:33:36.038795Z","outcome":"complete","total_cost_usd":0.0,"spend_usd":0.0,"cost_source":"unknown","ended_at":"2026-12-29T23:33:36.087468Z","trace_id":"6f5923dc3512e0556818da450dc412cf","outer_run_id":"","upstream_run":"","agent":"silent","work_item_id":"acme/api#9","labels":{"team":"web"},"stop_reason":"verified","reason":"the agent exited 0, and nothing checked its work","next_step":"","over_budget":false,"skipped":false,"imported":false,"max_cost_usd":1.5,"reserved_usd":1.5,"iterations":1,"unknown_cost_iterations":1,"mismatch_iterations":0,"num_turns":0,"tool_calls":0,"duration_seconds":0.00206196,"spent":{"tokens":0},"model":"","runtime":"","per_model_usage":{}}');
INSERT INTO "fullsend_run_summaries" VALUES(1798587222083,'fs-kil-210d871dc97f','2026-12-29T23:33:36.669437Z','killed','acme/api#10','running','','',1,0,0,0.5,0.0,0,0.0,0.0,'{"run_id":"fs-kil-210d871dc97f","started_at":"2026-12-29T23:33:36.669437Z","outcome":"running","total_cost_usd":0.5,"spend_usd":0.5,"cost_source":"reported","ended_at":null,"trace_id":"3c084b64634db130753b711247ad7500","outer_run_id":"","upstream_run":"","agent":"killed","work_item_id":"acme/api#10","labels":{"team":"web"},"stop_reason":"","reason":"","next_step":"","over_budget":false,"skipped":false,"imported":false,"max_cost_usd":2.0,"reserved_usd":2.0,"iterations":1,"unknown_cost_iterations":0,"mismatch_iterations":0,"num_turns":0,"tool_calls":0,"duration_seconds":3.373271713,"spent":{"tokens":0},"model":"","runtime":"","per_model_usage":{}}');
CREATE TABLE fullsend_schema (
	version INTEGER NOT NULL, 
	PRIMARY KEY (version)
);
INSERT INTO "fullsend_schema" VALUES(1);
CREATE TABLE fullsend_unstarted (
	run_id VARCHAR(64) NOT NULL, 
	PRIMARY KEY (run_id)
);
CREATE INDEX ix_fullsend_accounts_period ON fullsend_accounts (period);
CREATE INDEX fullsend_holds_by_lease ON fullsend_holds (account_id, lease_until);
CREATE INDEX ix_fullsend_grants_account_id ON fullsend_grants (account_id);
CREATE INDEX fullsend_run_summaries_by_start ON fullsend_run_summaries (started_at);
CREATE INDEX fullsend_run_models_by_run ON fullsend_run_models (run_id);
CREATE INDEX fullsend_run_labels_by_run ON fullsend_run_labels (run_id);
CREATE VIEW fullsend_runs AS SELECT run_id, started_at, agent, work_item_id, CASE WHEN outcome = 'running' AND lease_until < strftime('%s', 'now') * 1000 THEN 'failed' ELSE outcome END AS outcome, CASE WHEN outcome = 'running' AND lease_until < strftime('%s', 'now') * 1000 THEN 'killed' ELSE stop_reason END AS stop_reason, outer_run_id, iterations, over_budget, CASE WHEN outcome = 'running' AND lease_until < strftime('%s', 'now') * 1000 THEN 1 ELSE needs_attention END AS needs_attention, reported_usd, estimated_usd, unknown_cost, input_tokens, cache_read_tokens, summary, reported_usd + estimated_usd AS spend_usd FROM fullsend_run_summaries;
COMMIT;

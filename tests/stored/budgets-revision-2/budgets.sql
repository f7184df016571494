BEGIN TRANSACTION;
CREATE TABLE fullsend_account_details (
	account_id VARCHAR(32) NOT NULL, 
	earlier_id VARCHAR(32), 
	warned_by VARCHAR(64), 
	PRIMARY KEY (account_id)
);
INSERT INTO "fullsend_account_details" VALUES('6c44cfe44a1f381f908dc73d8a36686c',NULL,'fs-rev-ceb625c2b5d9');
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
INSERT INTO "fullsend_accounts" VALUES('6c44cfe44a1f381f908dc73d8a36686c','668ce3977aa28cff5f65d57b8b12ac0e','per-team','{"team": "web"}',8500000000,1,0);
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
INSERT INTO "fullsend_grants" VALUES('93d2e308293c47afad8ff1fb92996729','6c44cfe44a1f381f908dc73d8a36686c',5000000000,0,1798321248073,'release-bot','Release week');
CREATE TABLE fullsend_holds (
	run_id VARCHAR(64) NOT NULL, 
	account_id VARCHAR(32) NOT NULL, 
	granted_nanos BIGINT NOT NULL, 
	booked_nanos BIGINT NOT NULL, 
	unknown_cost INTEGER DEFAULT '0' NOT NULL, 
	lease_until BIGINT NOT NULL, 
	PRIMARY KEY (run_id, account_id)
);
INSERT INTO "fullsend_holds" VALUES('fs-rev-ceb625c2b5d9','6c44cfe44a1f381f908dc73d8a36686c',10000000000,8500000000,0,0);
CREATE TABLE fullsend_revision (
	revision INTEGER NOT NULL
);
INSERT INTO "fullsend_revision" VALUES(2);
CREATE TABLE fullsend_run_labels (
	run_id TEXT NOT NULL, 
	label TEXT NOT NULL, 
	value TEXT NOT NULL
);
INSERT INTO "fullsend_run_labels" VALUES('fs-rev-ceb625c2b5d9','team','web');
CREATE TABLE fullsend_run_models (
	run_id TEXT NOT NULL, 
	model TEXT NOT NULL, 
	reported_usd DOUBLE NOT NULL, 
	estimated_usd DOUBLE NOT NULL, 
	unknown_cost BIGINT NOT NULL, 
	input_tokens DOUBLE NOT NULL, 
	cache_read_tokens DOUBLE NOT NULL
);
INSERT INTO "fullsend_run_models" VALUES('fs-rev-ceb625c2b5d9','',8.5,0.0,0,0.0,0.0);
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
INSERT INTO "fullsend_run_summaries" VALUES(0,'fs-rev-ceb625c2b5d9','2026-12-26T21:40:46.156604Z','review','unknown','complete','verified','',1,0,0,8.5,0.0,0,0.0,0.0,'{"run_id":"fs-rev-ceb625c2b5d9","started_at":"2026-12-26T21:40:46.156604Z","outcome":"complete","total_cost_usd":8.5,"spend_usd":8.5,"cost_source":"reported","ended_at":"2026-12-26T21:40:46.354226Z","trace_id":"d325889db997fea0d99e8687ec71435b","outer_run_id":"","upstream_run":"","agent":"review","work_item_id":"unknown","labels":{"team":"web"},"stop_reason":"verified","reason":"the agent exited 0, and nothing checked its work","next_step":"","over_budget":false,"skipped":false,"imported":false,"max_cost_usd":10.0,"reserved_usd":10.0,"iterations":1,"unknown_cost_iterations":0,"mismatch_iterations":0,"num_turns":0,"tool_calls":0,"duration_seconds":0.012200055,"spent":{"tokens":0},"model":"","runtime":"","per_model_usage":{}}');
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

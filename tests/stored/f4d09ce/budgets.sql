BEGIN TRANSACTION;
CREATE TABLE fullsend_accounts (
            id VARCHAR(32) PRIMARY KEY, period VARCHAR(32), budget TEXT, scope TEXT,
            spent_nanos BIGINT, runs BIGINT, unknown_cost_runs BIGINT, warned_by VARCHAR(64), carried_nanos BIGINT DEFAULT 0, carries_over INTEGER DEFAULT 0);
INSERT INTO "fullsend_accounts" VALUES('d945d9bbc3844e08d726bc520391be59','09a5816a78782ed90a0fe68a59899862','monthly','{"team": "web"}',3500000000,3,1,NULL,0,0);
CREATE TABLE fullsend_grants (
            id VARCHAR(32) PRIMARY KEY, account_id VARCHAR(32), nanos BIGINT, runs BIGINT,
            granted_at BIGINT, granted_by TEXT, reason TEXT);
INSERT INTO "fullsend_grants" VALUES('a45633a53dc748618ee251b9dd7ff722','d945d9bbc3844e08d726bc520391be59',5000000000,0,1798913091418,'lead','Release week');
CREATE TABLE fullsend_holds (
            run_id VARCHAR(64), account_id VARCHAR(32), granted_nanos BIGINT, booked_nanos BIGINT,
            unknown_cost INTEGER DEFAULT 0, lease_until BIGINT, unconfirmed_nanos BIGINT DEFAULT 0, keeps_all INTEGER DEFAULT 0, PRIMARY KEY (run_id, account_id));
INSERT INTO "fullsend_holds" VALUES('fs-rev-dd40bb30318b','d945d9bbc3844e08d726bc520391be59',5000000000,3000000000,0,0,0,0);
INSERT INTO "fullsend_holds" VALUES('fs-rev-2bf479f556c0','d945d9bbc3844e08d726bc520391be59',1500000000,0,1,1,0,1);
INSERT INTO "fullsend_holds" VALUES('fs-rev-9ccd524f2912','d945d9bbc3844e08d726bc520391be59',2000000000,500000000,0,1798913090445,0,0);
CREATE TABLE fullsend_orders (
            id VARCHAR(32) PRIMARY KEY, target VARCHAR(64), scope TEXT, frozen TEXT,
            person TEXT, given_at BIGINT, reason TEXT,
            lifted_by TEXT, lifted_at BIGINT, lifted_reason TEXT);
INSERT INTO "fullsend_orders" VALUES('340f656b4ecdfacb364192ec9f1c465e','42fab36cf9bc8079a213ee4b5f898116','{"team": "api"}','monthly (team=api)','lead',1798913091649,'A runaway job',NULL,NULL,NULL);
CREATE TABLE fullsend_run_labels (run_id TEXT, label TEXT, value TEXT);
INSERT INTO "fullsend_run_labels" VALUES('fs-rev-dd40bb30318b','team','web');
INSERT INTO "fullsend_run_labels" VALUES('fs-rev-2bf479f556c0','team','web');
INSERT INTO "fullsend_run_labels" VALUES('fs-rev-9ccd524f2912','team','web');
CREATE TABLE fullsend_run_models (
            run_id TEXT, model TEXT, reported_usd DOUBLE PRECISION, estimated_usd DOUBLE PRECISION,
            unknown_cost BIGINT, input_tokens DOUBLE PRECISION, cache_read_tokens DOUBLE PRECISION, unconfirmed_usd DOUBLE PRECISION DEFAULT 0, output_tokens DOUBLE PRECISION DEFAULT 0, cache_write_tokens DOUBLE PRECISION DEFAULT 0, provider TEXT DEFAULT '');
INSERT INTO "fullsend_run_models" VALUES('fs-rev-dd40bb30318b','',3.0,0.0,0,0.0,0.0,0.0,0.0,0.0,'');
INSERT INTO "fullsend_run_models" VALUES('fs-rev-2bf479f556c0','',0.0,0.0,1,0.0,0.0,0.0,0.0,0.0,'');
INSERT INTO "fullsend_run_models" VALUES('fs-rev-9ccd524f2912','',0.5,0.0,0,0.0,0.0,0.0,0.0,0.0,'');
CREATE TABLE fullsend_run_summaries (
            lease_until BIGINT, run_id TEXT PRIMARY KEY, started_at TEXT, agent TEXT,
            work_item_id TEXT, outcome TEXT, stop_reason TEXT, outer_run_id TEXT,
            iterations BIGINT, over_budget BIGINT, needs_attention BIGINT,
            reported_usd DOUBLE PRECISION, estimated_usd DOUBLE PRECISION, unknown_cost BIGINT,
            input_tokens DOUBLE PRECISION, cache_read_tokens DOUBLE PRECISION, summary TEXT, unconfirmed_usd DOUBLE PRECISION DEFAULT 0, verified BIGINT DEFAULT 0, stopped_by_budget BIGINT DEFAULT 0, cache_misses BIGINT DEFAULT 0, output_tokens DOUBLE PRECISION DEFAULT 0, cache_write_tokens DOUBLE PRECISION DEFAULT 0, cache_miss_usd DOUBLE PRECISION DEFAULT 0, input_usd DOUBLE PRECISION DEFAULT 0, cache_read_usd DOUBLE PRECISION DEFAULT 0, cache_write_usd DOUBLE PRECISION DEFAULT 0, output_usd DOUBLE PRECISION DEFAULT 0, reasoning_usd DOUBLE PRECISION DEFAULT 0, fees_usd DOUBLE PRECISION DEFAULT 0);
INSERT INTO "fullsend_run_summaries" VALUES(0,'fs-rev-dd40bb30318b','2027-01-02T18:04:45.005532Z','review','unknown','complete','verified','',1,0,0,3.0,0.0,0,0.0,0.0,'{"format_version":1,"run_id":"fs-rev-dd40bb30318b","trace_id":"c0c2d13bdb82299b23493cd156646e54","agent":"review","work_item_id":"unknown","labels":{"team":"web"},"started_at":"2027-01-02T18:04:45.005532Z","ended_at":"2027-01-02T18:04:45.036669Z","outcome":"complete","stop_reason":"verified","reason":"the agent exited 0, and nothing checked its work","next_step":"","limits_hit":[],"hard_cap":true,"total_cost_usd":3.0,"spend_usd":3.0,"unconfirmed_usd":0.0,"cost_source":"reported","iterations":1,"zero_cost_iterations":0,"unknown_cost_iterations":0,"mismatch_iterations":0,"num_turns":0,"tool_calls":0,"spent":{"usd":3.0,"tokens":0,"turns":0,"tool_calls":0,"iterations":1},"token_usage":{"input":0,"output":0,"reasoning":0,"cache_creation":0,"cache_read":0},"model":"","runtime":"","over_budget":false,"duration_seconds":0.005805435,"max_cost_usd":5.0,"shared_budget":"monthly","reserved_usd":5.0,"imported":false,"skipped":false,"upstream_run":"","outer_run_id":"","per_model_usage":{},"after_outer_run":null,"resumes":"","job_spend_usd":3.0,"job_spend_is_floor":false,"verified":false,"usd_by_token_kind":{},"cache_misses":0,"cache_miss_usd":0.0,"retry_usd":0.0,"largest_cause":"","host":"runner.test","job_url":"","stopped_by":"","usd_per_minute":0.0,"done":null,"remaining":null}',0.0,0,0,0,0.0,0.0,0.0,0.0,0.0,0.0,0.0,0.0,0.0);
INSERT INTO "fullsend_run_summaries" VALUES(0,'fs-rev-2bf479f556c0','2027-01-02T18:04:45.313164Z','review','unknown','complete','verified','',1,0,1,0.0,0.0,1,0.0,0.0,'{"format_version":1,"run_id":"fs-rev-2bf479f556c0","trace_id":"01ce1e3dc1c3434dbce24e240bc02554","agent":"review","work_item_id":"unknown","labels":{"team":"web"},"started_at":"2027-01-02T18:04:45.313164Z","ended_at":"2027-01-02T18:04:45.345650Z","outcome":"complete","stop_reason":"verified","reason":"the agent exited 0, and nothing checked its work","next_step":"","limits_hit":[],"hard_cap":true,"total_cost_usd":0.0,"spend_usd":0.0,"unconfirmed_usd":0.0,"cost_source":"unknown","iterations":1,"zero_cost_iterations":1,"unknown_cost_iterations":1,"mismatch_iterations":0,"num_turns":0,"tool_calls":0,"spent":{"usd":0.0,"tokens":0,"turns":0,"tool_calls":0,"iterations":1},"token_usage":{"input":0,"output":0,"reasoning":0,"cache_creation":0,"cache_read":0},"model":"","runtime":"","over_budget":false,"duration_seconds":0.004437445,"max_cost_usd":1.5,"shared_budget":"monthly","reserved_usd":1.5,"imported":false,"skipped":false,"upstream_run":"","outer_run_id":"","per_model_usage":{},"after_outer_run":null,"resumes":"","job_spend_usd":0.0,"job_spend_is_floor":false,"verified":false,"usd_by_token_kind":{},"cache_misses":0,"cache_miss_usd":0.0,"retry_usd":0.0,"largest_cause":"","host":"runner.test","job_url":"","stopped_by":"","usd_per_minute":0.0,"done":null,"remaining":null}',0.0,0,0,0,0.0,0.0,0.0,0.0,0.0,0.0,0.0,0.0,0.0);
INSERT INTO "fullsend_run_summaries" VALUES(1798913090447,'fs-rev-9ccd524f2912','2027-01-02T18:04:45.619536Z','review','unknown','running','','',1,0,0,0.5,0.0,0,0.0,0.0,'{"format_version":1,"run_id":"fs-rev-9ccd524f2912","trace_id":"bd24133055b66635d1b0b1e8007e53a8","agent":"review","work_item_id":"unknown","labels":{"team":"web"},"started_at":"2027-01-02T18:04:45.619536Z","ended_at":null,"outcome":"running","stop_reason":"","reason":"","next_step":"","limits_hit":[],"hard_cap":true,"total_cost_usd":0.5,"spend_usd":0.5,"unconfirmed_usd":0.0,"cost_source":"reported","iterations":1,"zero_cost_iterations":0,"unknown_cost_iterations":0,"mismatch_iterations":0,"num_turns":0,"tool_calls":0,"spent":{"usd":0.5,"tokens":0,"turns":0,"tool_calls":0,"iterations":1},"token_usage":{"input":0,"output":0,"reasoning":0,"cache_creation":0,"cache_read":0},"model":"","runtime":"","over_budget":false,"duration_seconds":0.007883151,"max_cost_usd":2.0,"shared_budget":"monthly","reserved_usd":2.0,"imported":false,"skipped":false,"upstream_run":"","outer_run_id":"","per_model_usage":{},"after_outer_run":null,"resumes":"","job_spend_usd":0.5,"job_spend_is_floor":false,"verified":false,"usd_by_token_kind":{},"cache_misses":0,"cache_miss_usd":0.0,"retry_usd":0.0,"largest_cause":"","host":"runner.test","job_url":"","stopped_by":"","usd_per_minute":0.5,"done":null,"remaining":null}',0.0,0,0,0,0.0,0.0,0.0,0.0,0.0,0.0,0.0,0.0,0.0);
CREATE TABLE fullsend_schema (version INTEGER PRIMARY KEY);
INSERT INTO "fullsend_schema" VALUES(5);
CREATE TABLE fullsend_unstarted (run_id VARCHAR(64) PRIMARY KEY);
CREATE INDEX ix_fullsend_accounts_period ON fullsend_accounts (period);
CREATE INDEX fullsend_holds_by_lease ON fullsend_holds (account_id, lease_until);
CREATE INDEX ix_fullsend_grants_account_id ON fullsend_grants (account_id);
CREATE INDEX fullsend_run_summaries_by_start ON fullsend_run_summaries (started_at);
CREATE INDEX fullsend_run_models_by_run ON fullsend_run_models (run_id);
CREATE INDEX fullsend_run_labels_by_run ON fullsend_run_labels (run_id);
CREATE INDEX fullsend_orders_by_target ON fullsend_orders (target);
CREATE INDEX fullsend_run_summaries_by_lease ON fullsend_run_summaries (lease_until);
CREATE VIEW fullsend_runs AS SELECT run_id, started_at, agent, work_item_id,
            CASE WHEN outcome = 'running' AND lease_until < strftime('%s', 'now') * 1000 THEN 'failed' ELSE outcome END AS outcome,
            CASE WHEN outcome = 'running' AND lease_until < strftime('%s', 'now') * 1000 THEN 'killed' ELSE stop_reason END AS stop_reason,
            outer_run_id, iterations, over_budget,
            CASE WHEN outcome = 'running' AND lease_until < strftime('%s', 'now') * 1000 THEN 1 ELSE needs_attention END AS needs_attention,
            reported_usd, estimated_usd, unknown_cost, input_tokens, cache_read_tokens, summary,
            reported_usd + estimated_usd AS spend_usd, unconfirmed_usd, verified, stopped_by_budget, cache_misses, output_tokens, cache_write_tokens, cache_miss_usd, input_usd, cache_read_usd, cache_write_usd, output_usd, reasoning_usd, fees_usd
            FROM fullsend_run_summaries;
COMMIT;

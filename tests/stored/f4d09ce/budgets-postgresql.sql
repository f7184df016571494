CREATE TABLE public.fullsend_accounts (
    id character varying(32) NOT NULL,
    period character varying(32),
    budget text,
    scope text,
    spent_nanos bigint,
    runs bigint,
    unknown_cost_runs bigint,
    warned_by character varying(64),
    carried_nanos bigint DEFAULT 0,
    carries_over integer DEFAULT 0
);
CREATE TABLE public.fullsend_grants (
    id character varying(32) NOT NULL,
    account_id character varying(32),
    nanos bigint,
    runs bigint,
    granted_at bigint,
    granted_by text,
    reason text
);
CREATE TABLE public.fullsend_holds (
    run_id character varying(64) NOT NULL,
    account_id character varying(32) NOT NULL,
    granted_nanos bigint,
    booked_nanos bigint,
    unknown_cost integer DEFAULT 0,
    lease_until bigint,
    unconfirmed_nanos bigint DEFAULT 0,
    keeps_all integer DEFAULT 0
);
CREATE TABLE public.fullsend_orders (
    id character varying(32) NOT NULL,
    target character varying(64),
    scope text,
    frozen text,
    person text,
    given_at bigint,
    reason text,
    lifted_by text,
    lifted_at bigint,
    lifted_reason text
);
CREATE TABLE public.fullsend_run_labels (
    run_id text,
    label text,
    value text
);
CREATE TABLE public.fullsend_run_models (
    run_id text,
    model text,
    reported_usd double precision,
    estimated_usd double precision,
    unknown_cost bigint,
    input_tokens double precision,
    cache_read_tokens double precision,
    unconfirmed_usd double precision DEFAULT 0,
    output_tokens double precision DEFAULT 0,
    cache_write_tokens double precision DEFAULT 0,
    provider text DEFAULT ''::text
);
CREATE TABLE public.fullsend_run_summaries (
    lease_until bigint,
    run_id text NOT NULL,
    started_at text,
    agent text,
    work_item_id text,
    outcome text,
    stop_reason text,
    outer_run_id text,
    iterations bigint,
    over_budget bigint,
    needs_attention bigint,
    reported_usd double precision,
    estimated_usd double precision,
    unknown_cost bigint,
    input_tokens double precision,
    cache_read_tokens double precision,
    summary text,
    unconfirmed_usd double precision DEFAULT 0,
    verified bigint DEFAULT 0,
    stopped_by_budget bigint DEFAULT 0,
    cache_misses bigint DEFAULT 0,
    output_tokens double precision DEFAULT 0,
    cache_write_tokens double precision DEFAULT 0,
    cache_miss_usd double precision DEFAULT 0,
    input_usd double precision DEFAULT 0,
    cache_read_usd double precision DEFAULT 0,
    cache_write_usd double precision DEFAULT 0,
    output_usd double precision DEFAULT 0,
    reasoning_usd double precision DEFAULT 0,
    fees_usd double precision DEFAULT 0
);
CREATE VIEW public.fullsend_runs AS
 SELECT fullsend_run_summaries.run_id,
    fullsend_run_summaries.started_at,
    fullsend_run_summaries.agent,
    fullsend_run_summaries.work_item_id,
        CASE
            WHEN ((fullsend_run_summaries.outcome = 'running'::text) AND ((fullsend_run_summaries.lease_until)::double precision < (date_part('epoch'::text, now()) * (1000)::double precision))) THEN 'failed'::text
            ELSE fullsend_run_summaries.outcome
        END AS outcome,
        CASE
            WHEN ((fullsend_run_summaries.outcome = 'running'::text) AND ((fullsend_run_summaries.lease_until)::double precision < (date_part('epoch'::text, now()) * (1000)::double precision))) THEN 'killed'::text
            ELSE fullsend_run_summaries.stop_reason
        END AS stop_reason,
    fullsend_run_summaries.outer_run_id,
    fullsend_run_summaries.iterations,
    fullsend_run_summaries.over_budget,
        CASE
            WHEN ((fullsend_run_summaries.outcome = 'running'::text) AND ((fullsend_run_summaries.lease_until)::double precision < (date_part('epoch'::text, now()) * (1000)::double precision))) THEN (1)::bigint
            ELSE fullsend_run_summaries.needs_attention
        END AS needs_attention,
    fullsend_run_summaries.reported_usd,
    fullsend_run_summaries.estimated_usd,
    fullsend_run_summaries.unknown_cost,
    fullsend_run_summaries.input_tokens,
    fullsend_run_summaries.cache_read_tokens,
    fullsend_run_summaries.summary,
    (fullsend_run_summaries.reported_usd + fullsend_run_summaries.estimated_usd) AS spend_usd,
    fullsend_run_summaries.unconfirmed_usd,
    fullsend_run_summaries.verified,
    fullsend_run_summaries.stopped_by_budget,
    fullsend_run_summaries.cache_misses,
    fullsend_run_summaries.output_tokens,
    fullsend_run_summaries.cache_write_tokens,
    fullsend_run_summaries.cache_miss_usd,
    fullsend_run_summaries.input_usd,
    fullsend_run_summaries.cache_read_usd,
    fullsend_run_summaries.cache_write_usd,
    fullsend_run_summaries.output_usd,
    fullsend_run_summaries.reasoning_usd,
    fullsend_run_summaries.fees_usd
   FROM public.fullsend_run_summaries;
CREATE TABLE public.fullsend_schema (
    version integer NOT NULL
);
CREATE TABLE public.fullsend_unstarted (
    run_id character varying(64) NOT NULL
);
INSERT INTO public.fullsend_accounts VALUES ('d945d9bbc3844e08d726bc520391be59', '09a5816a78782ed90a0fe68a59899862', 'monthly', '{"team": "web"}', 3500000000, 3, 1, NULL, 0, 0);
INSERT INTO public.fullsend_grants VALUES ('e014d7c148014d9787cb5b3cc54ded5b', 'd945d9bbc3844e08d726bc520391be59', 5000000000, 0, 1798913099642, 'lead', 'Release week');
INSERT INTO public.fullsend_holds VALUES ('fs-rev-1fcaf86384be', 'd945d9bbc3844e08d726bc520391be59', 5000000000, 3000000000, 0, 0, 0, 0);
INSERT INTO public.fullsend_holds VALUES ('fs-rev-c1e93427ed68', 'd945d9bbc3844e08d726bc520391be59', 1500000000, 0, 1, 1, 0, 1);
INSERT INTO public.fullsend_holds VALUES ('fs-rev-530e9b398149', 'd945d9bbc3844e08d726bc520391be59', 2000000000, 500000000, 0, 1798913098852, 0, 0);
INSERT INTO public.fullsend_orders VALUES ('6635e29d3e80730c5814252f6f6ce1ad', '42fab36cf9bc8079a213ee4b5f898116', '{"team": "api"}', 'monthly (team=api)', 'lead', 1798913099962, 'A runaway job', NULL, NULL, NULL);
INSERT INTO public.fullsend_run_labels VALUES ('fs-rev-1fcaf86384be', 'team', 'web');
INSERT INTO public.fullsend_run_labels VALUES ('fs-rev-c1e93427ed68', 'team', 'web');
INSERT INTO public.fullsend_run_labels VALUES ('fs-rev-530e9b398149', 'team', 'web');
INSERT INTO public.fullsend_run_models VALUES ('fs-rev-1fcaf86384be', '', 3, 0, 0, 0, 0, 0, 0, 0, '');
INSERT INTO public.fullsend_run_models VALUES ('fs-rev-c1e93427ed68', '', 0, 0, 1, 0, 0, 0, 0, 0, '');
INSERT INTO public.fullsend_run_models VALUES ('fs-rev-530e9b398149', '', 0.5, 0, 0, 0, 0, 0, 0, 0, '');
INSERT INTO public.fullsend_run_summaries VALUES (0, 'fs-rev-1fcaf86384be', '2027-01-02T18:04:53.022335Z', 'review', 'unknown', 'complete', 'verified', '', 1, 0, 0, 3, 0, 0, 0, 0, '{"format_version":1,"run_id":"fs-rev-1fcaf86384be","trace_id":"75fa9346b7153ce07ac25ba881cb4a8c","agent":"review","work_item_id":"unknown","labels":{"team":"web"},"started_at":"2027-01-02T18:04:53.022335Z","ended_at":"2027-01-02T18:04:53.071920Z","outcome":"complete","stop_reason":"verified","reason":"the agent exited 0, and nothing checked its work","next_step":"","limits_hit":[],"hard_cap":true,"total_cost_usd":3.0,"spend_usd":3.0,"unconfirmed_usd":0.0,"cost_source":"reported","iterations":1,"zero_cost_iterations":0,"unknown_cost_iterations":0,"mismatch_iterations":0,"num_turns":0,"tool_calls":0,"spent":{"usd":3.0,"tokens":0,"turns":0,"tool_calls":0,"iterations":1},"token_usage":{"input":0,"output":0,"reasoning":0,"cache_creation":0,"cache_read":0},"model":"","runtime":"","over_budget":false,"duration_seconds":0.005251739,"max_cost_usd":5.0,"shared_budget":"monthly","reserved_usd":5.0,"imported":false,"skipped":false,"upstream_run":"","outer_run_id":"","per_model_usage":{},"after_outer_run":null,"resumes":"","job_spend_usd":3.0,"job_spend_is_floor":false,"verified":false,"usd_by_token_kind":{},"cache_misses":0,"cache_miss_usd":0.0,"retry_usd":0.0,"largest_cause":"","host":"runner.test","job_url":"","stopped_by":"","usd_per_minute":0.0,"done":null,"remaining":null}', 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
INSERT INTO public.fullsend_run_summaries VALUES (0, 'fs-rev-c1e93427ed68', '2027-01-02T18:04:53.472193Z', 'review', 'unknown', 'complete', 'verified', '', 1, 0, 1, 0, 0, 1, 0, 0, '{"format_version":1,"run_id":"fs-rev-c1e93427ed68","trace_id":"9cdf1ddea3e2f1876af7abc68f1bae30","agent":"review","work_item_id":"unknown","labels":{"team":"web"},"started_at":"2027-01-02T18:04:53.472193Z","ended_at":"2027-01-02T18:04:53.532370Z","outcome":"complete","stop_reason":"verified","reason":"the agent exited 0, and nothing checked its work","next_step":"","limits_hit":[],"hard_cap":true,"total_cost_usd":0.0,"spend_usd":0.0,"unconfirmed_usd":0.0,"cost_source":"unknown","iterations":1,"zero_cost_iterations":1,"unknown_cost_iterations":1,"mismatch_iterations":0,"num_turns":0,"tool_calls":0,"spent":{"usd":0.0,"tokens":0,"turns":0,"tool_calls":0,"iterations":1},"token_usage":{"input":0,"output":0,"reasoning":0,"cache_creation":0,"cache_read":0},"model":"","runtime":"","over_budget":false,"duration_seconds":0.005549143,"max_cost_usd":1.5,"shared_budget":"monthly","reserved_usd":1.5,"imported":false,"skipped":false,"upstream_run":"","outer_run_id":"","per_model_usage":{},"after_outer_run":null,"resumes":"","job_spend_usd":0.0,"job_spend_is_floor":false,"verified":false,"usd_by_token_kind":{},"cache_misses":0,"cache_miss_usd":0.0,"retry_usd":0.0,"largest_cause":"","host":"runner.test","job_url":"","stopped_by":"","usd_per_minute":0.0,"done":null,"remaining":null}', 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
INSERT INTO public.fullsend_run_summaries VALUES (1798913098858, 'fs-rev-530e9b398149', '2027-01-02T18:04:53.922434Z', 'review', 'unknown', 'running', '', '', 1, 0, 0, 0.5, 0, 0, 0, 0, '{"format_version":1,"run_id":"fs-rev-530e9b398149","trace_id":"c4cb52526415cb4ba561122011507a05","agent":"review","work_item_id":"unknown","labels":{"team":"web"},"started_at":"2027-01-02T18:04:53.922434Z","ended_at":null,"outcome":"running","stop_reason":"","reason":"","next_step":"","limits_hit":[],"hard_cap":true,"total_cost_usd":0.5,"spend_usd":0.5,"unconfirmed_usd":0.0,"cost_source":"reported","iterations":1,"zero_cost_iterations":0,"unknown_cost_iterations":0,"mismatch_iterations":0,"num_turns":0,"tool_calls":0,"spent":{"usd":0.5,"tokens":0,"turns":0,"tool_calls":0,"iterations":1},"token_usage":{"input":0,"output":0,"reasoning":0,"cache_creation":0,"cache_read":0},"model":"","runtime":"","over_budget":false,"duration_seconds":0.012782816,"max_cost_usd":2.0,"shared_budget":"monthly","reserved_usd":2.0,"imported":false,"skipped":false,"upstream_run":"","outer_run_id":"","per_model_usage":{},"after_outer_run":null,"resumes":"","job_spend_usd":0.5,"job_spend_is_floor":false,"verified":false,"usd_by_token_kind":{},"cache_misses":0,"cache_miss_usd":0.0,"retry_usd":0.0,"largest_cause":"","host":"runner.test","job_url":"","stopped_by":"","usd_per_minute":0.5,"done":null,"remaining":null}', 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
INSERT INTO public.fullsend_schema VALUES (5);
ALTER TABLE ONLY public.fullsend_accounts
    ADD CONSTRAINT fullsend_accounts_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.fullsend_grants
    ADD CONSTRAINT fullsend_grants_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.fullsend_holds
    ADD CONSTRAINT fullsend_holds_pkey PRIMARY KEY (run_id, account_id);
ALTER TABLE ONLY public.fullsend_orders
    ADD CONSTRAINT fullsend_orders_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.fullsend_run_summaries
    ADD CONSTRAINT fullsend_run_summaries_pkey PRIMARY KEY (run_id);
ALTER TABLE ONLY public.fullsend_schema
    ADD CONSTRAINT fullsend_schema_pkey PRIMARY KEY (version);
ALTER TABLE ONLY public.fullsend_unstarted
    ADD CONSTRAINT fullsend_unstarted_pkey PRIMARY KEY (run_id);
CREATE INDEX fullsend_holds_by_lease ON public.fullsend_holds USING btree (account_id, lease_until);
CREATE INDEX fullsend_orders_by_target ON public.fullsend_orders USING btree (target);
CREATE INDEX fullsend_run_labels_by_run ON public.fullsend_run_labels USING btree (run_id);
CREATE INDEX fullsend_run_models_by_run ON public.fullsend_run_models USING btree (run_id);
CREATE INDEX fullsend_run_summaries_by_lease ON public.fullsend_run_summaries USING btree (lease_until);
CREATE INDEX fullsend_run_summaries_by_start ON public.fullsend_run_summaries USING btree (started_at);
CREATE INDEX ix_fullsend_accounts_period ON public.fullsend_accounts USING btree (period);
CREATE INDEX ix_fullsend_grants_account_id ON public.fullsend_grants USING btree (account_id);

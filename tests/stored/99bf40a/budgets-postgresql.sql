CREATE TABLE public.fullsend_account_details (
    account_id character varying(32) NOT NULL,
    earlier_id character varying(32),
    warned_by character varying(64)
);
CREATE TABLE public.fullsend_accounts (
    id character varying(32) NOT NULL,
    period character varying(32) NOT NULL,
    budget text NOT NULL,
    scope text NOT NULL,
    spent_nanos bigint NOT NULL,
    runs bigint NOT NULL,
    unknown_cost_runs bigint NOT NULL
);
CREATE TABLE public.fullsend_grants (
    id character varying(32) NOT NULL,
    account_id character varying(32) NOT NULL,
    nanos bigint NOT NULL,
    runs bigint NOT NULL,
    granted_at bigint NOT NULL,
    granted_by text NOT NULL,
    reason text NOT NULL
);
CREATE TABLE public.fullsend_holds (
    run_id character varying(64) NOT NULL,
    account_id character varying(32) NOT NULL,
    granted_nanos bigint NOT NULL,
    booked_nanos bigint NOT NULL,
    unknown_cost integer DEFAULT 0 NOT NULL,
    lease_until bigint NOT NULL
);
CREATE TABLE public.fullsend_revision (
    revision integer NOT NULL
);
CREATE TABLE public.fullsend_run_labels (
    run_id text NOT NULL,
    label text NOT NULL,
    value text NOT NULL
);
CREATE TABLE public.fullsend_run_models (
    run_id text NOT NULL,
    model text NOT NULL,
    reported_usd double precision NOT NULL,
    estimated_usd double precision NOT NULL,
    unknown_cost bigint NOT NULL,
    input_tokens double precision NOT NULL,
    cache_read_tokens double precision NOT NULL
);
CREATE TABLE public.fullsend_run_summaries (
    lease_until bigint NOT NULL,
    run_id text NOT NULL,
    started_at text NOT NULL,
    agent text NOT NULL,
    work_item_id text NOT NULL,
    outcome text NOT NULL,
    stop_reason text NOT NULL,
    outer_run_id text NOT NULL,
    iterations bigint NOT NULL,
    over_budget bigint NOT NULL,
    needs_attention bigint NOT NULL,
    reported_usd double precision NOT NULL,
    estimated_usd double precision NOT NULL,
    unknown_cost bigint NOT NULL,
    input_tokens double precision NOT NULL,
    cache_read_tokens double precision NOT NULL,
    summary text NOT NULL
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
    (fullsend_run_summaries.reported_usd + fullsend_run_summaries.estimated_usd) AS spend_usd
   FROM public.fullsend_run_summaries;
CREATE TABLE public.fullsend_schema (
    version integer NOT NULL
);
CREATE SEQUENCE public.fullsend_schema_version_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.fullsend_schema_version_seq OWNED BY public.fullsend_schema.version;
CREATE TABLE public.fullsend_unstarted (
    run_id character varying(64) NOT NULL
);
ALTER TABLE ONLY public.fullsend_schema ALTER COLUMN version SET DEFAULT nextval('public.fullsend_schema_version_seq'::regclass);
INSERT INTO public.fullsend_account_details VALUES ('6e083dc2a86f7c5459802ddb750cdc93', 'aedd43e9a98f541cd12c2def4af9cc92', NULL);
INSERT INTO public.fullsend_account_details VALUES ('c36193871e2cda55751c35f25623be6e', 'bb699a639734449c83eeb8f7536a0899', NULL);
INSERT INTO public.fullsend_account_details VALUES ('c131a694453182fe4ab4e911da0e267b', 'e00d41864b06a7721da5f333f3f3ca7b', NULL);
INSERT INTO public.fullsend_accounts VALUES ('aedd43e9a98f541cd12c2def4af9cc92', '52f6048b8dcd5fae04e80a9b87d0d6d2', 'per-pr', '{"work_item": "7"}', 3000000000, 1, 0);
INSERT INTO public.fullsend_accounts VALUES ('b27d9183617e25913434bb2407350023', '725e83c0b72d014f83977089b7fa1443', 'monthly', '{"team": "web"}', 6500000000, 5, 1);
INSERT INTO public.fullsend_accounts VALUES ('c131a694453182fe4ab4e911da0e267b', '52f6048b8dcd5fae04e80a9b87d0d6d2', 'per-pr', '{"work_item": "acme/api#10"}', 500000000, 1, 0);
INSERT INTO public.fullsend_accounts VALUES ('f6164dd92589c270d34bd08414c07349', '52f6048b8dcd5fae04e80a9b87d0d6d2', 'per-pr', '{"work_item": "8"}', 2000000000, 1, 0);
INSERT INTO public.fullsend_accounts VALUES ('6e083dc2a86f7c5459802ddb750cdc93', '52f6048b8dcd5fae04e80a9b87d0d6d2', 'per-pr', '{"work_item": "acme/api#7"}', 1000000000, 1, 0);
INSERT INTO public.fullsend_accounts VALUES ('c36193871e2cda55751c35f25623be6e', '52f6048b8dcd5fae04e80a9b87d0d6d2', 'per-pr', '{"work_item": "acme/api#9"}', 0, 1, 1);
INSERT INTO public.fullsend_grants VALUES ('64b74bd7f10f426799fbd3f800a802d9', '6e083dc2a86f7c5459802ddb750cdc93', 5000000000, 0, 1798587228441, 'release-bot', 'Release week');
INSERT INTO public.fullsend_holds VALUES ('fs-fir-6519a3153b2e', 'aedd43e9a98f541cd12c2def4af9cc92', 5000000000, 3000000000, 0, 0);
INSERT INTO public.fullsend_holds VALUES ('fs-fir-6519a3153b2e', 'b27d9183617e25913434bb2407350023', 5000000000, 3000000000, 0, 0);
INSERT INTO public.fullsend_holds VALUES ('fs-fir-0fa3065e8062', 'f6164dd92589c270d34bd08414c07349', 5000000000, 2000000000, 0, 0);
INSERT INTO public.fullsend_holds VALUES ('fs-fir-0fa3065e8062', 'b27d9183617e25913434bb2407350023', 5000000000, 2000000000, 0, 0);
INSERT INTO public.fullsend_holds VALUES ('fs-out-cc122bf255fc', '6e083dc2a86f7c5459802ddb750cdc93', 5000000000, 1000000000, 0, 0);
INSERT INTO public.fullsend_holds VALUES ('fs-out-cc122bf255fc', 'b27d9183617e25913434bb2407350023', 5000000000, 1000000000, 0, 0);
INSERT INTO public.fullsend_holds VALUES ('fs-sil-632250b8290a', 'c36193871e2cda55751c35f25623be6e', 1500000000, 0, 1, 1);
INSERT INTO public.fullsend_holds VALUES ('fs-sil-632250b8290a', 'b27d9183617e25913434bb2407350023', 1500000000, 0, 1, 1);
INSERT INTO public.fullsend_holds VALUES ('fs-kil-387f0bf8ea92', 'c131a694453182fe4ab4e911da0e267b', 2000000000, 500000000, 0, 1798587235548);
INSERT INTO public.fullsend_holds VALUES ('fs-kil-387f0bf8ea92', 'b27d9183617e25913434bb2407350023', 2000000000, 500000000, 0, 1798587235548);
INSERT INTO public.fullsend_revision VALUES (2);
INSERT INTO public.fullsend_run_labels VALUES ('fs-out-cc122bf255fc', 'team', 'web');
INSERT INTO public.fullsend_run_labels VALUES ('fs-sil-632250b8290a', 'team', 'web');
INSERT INTO public.fullsend_run_labels VALUES ('fs-kil-387f0bf8ea92', 'team', 'web');
INSERT INTO public.fullsend_run_models VALUES ('fs-out-cc122bf255fc', '', 1, 0, 0, 0, 0);
INSERT INTO public.fullsend_run_models VALUES ('fs-sil-632250b8290a', '', 0, 0, 1, 0, 0);
INSERT INTO public.fullsend_run_models VALUES ('fs-kil-387f0bf8ea92', '', 0.5, 0, 0, 0, 0);
INSERT INTO public.fullsend_run_summaries VALUES (0, 'fs-out-cc122bf255fc', '2026-12-29T23:33:47.452628Z', 'outer', 'acme/api#7', 'complete', 'verified', '', 1, 0, 0, 1, 0, 0, 0, 0, '{"run_id":"fs-out-cc122bf255fc","started_at":"2026-12-29T23:33:47.452628Z","outcome":"complete","total_cost_usd":1.0,"spend_usd":1.0,"cost_source":"reported","ended_at":"2026-12-29T23:33:47.710596Z","trace_id":"8769417f6ec91f3f15f9cffdbb3f5f0a","outer_run_id":"","upstream_run":"","agent":"outer","work_item_id":"acme/api#7","labels":{"team":"web"},"stop_reason":"verified","reason":"the agent exited 0, and nothing checked its work","next_step":"","over_budget":false,"skipped":false,"imported":false,"max_cost_usd":5.0,"reserved_usd":5.0,"iterations":1,"unknown_cost_iterations":0,"mismatch_iterations":0,"num_turns":0,"tool_calls":0,"duration_seconds":0.201647331,"spent":{"tokens":0},"model":"","runtime":"","per_model_usage":{}}');
INSERT INTO public.fullsend_run_summaries VALUES (0, 'fs-sil-632250b8290a', '2026-12-29T23:33:49.377554Z', 'silent', 'acme/api#9', 'complete', 'verified', '', 1, 0, 1, 0, 0, 1, 0, 0, '{"run_id":"fs-sil-632250b8290a","started_at":"2026-12-29T23:33:49.377554Z","outcome":"complete","total_cost_usd":0.0,"spend_usd":0.0,"cost_source":"unknown","ended_at":"2026-12-29T23:33:49.456197Z","trace_id":"0abff8ef460f59e0e81dc91b789d0403","outer_run_id":"","upstream_run":"","agent":"silent","work_item_id":"acme/api#9","labels":{"team":"web"},"stop_reason":"verified","reason":"the agent exited 0, and nothing checked its work","next_step":"","over_budget":false,"skipped":false,"imported":false,"max_cost_usd":1.5,"reserved_usd":1.5,"iterations":1,"unknown_cost_iterations":1,"mismatch_iterations":0,"num_turns":0,"tool_calls":0,"duration_seconds":0.002969779,"spent":{"tokens":0},"model":"","runtime":"","per_model_usage":{}}');
INSERT INTO public.fullsend_run_summaries VALUES (1798587235560, 'fs-kil-387f0bf8ea92', '2026-12-29T23:33:50.419502Z', 'killed', 'acme/api#10', 'running', '', '', 1, 0, 0, 0.5, 0, 0, 0, 0, '{"run_id":"fs-kil-387f0bf8ea92","started_at":"2026-12-29T23:33:50.419502Z","outcome":"running","total_cost_usd":0.5,"spend_usd":0.5,"cost_source":"reported","ended_at":null,"trace_id":"6b6cf388c09d0420cac48963720620fd","outer_run_id":"","upstream_run":"","agent":"killed","work_item_id":"acme/api#10","labels":{"team":"web"},"stop_reason":"","reason":"","next_step":"","over_budget":false,"skipped":false,"imported":false,"max_cost_usd":2.0,"reserved_usd":2.0,"iterations":1,"unknown_cost_iterations":0,"mismatch_iterations":0,"num_turns":0,"tool_calls":0,"duration_seconds":3.035643836,"spent":{"tokens":0},"model":"","runtime":"","per_model_usage":{}}');
INSERT INTO public.fullsend_schema VALUES (1);
ALTER TABLE ONLY public.fullsend_account_details
    ADD CONSTRAINT fullsend_account_details_pkey PRIMARY KEY (account_id);
ALTER TABLE ONLY public.fullsend_accounts
    ADD CONSTRAINT fullsend_accounts_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.fullsend_grants
    ADD CONSTRAINT fullsend_grants_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.fullsend_holds
    ADD CONSTRAINT fullsend_holds_pkey PRIMARY KEY (run_id, account_id);
ALTER TABLE ONLY public.fullsend_run_summaries
    ADD CONSTRAINT fullsend_run_summaries_pkey PRIMARY KEY (run_id);
ALTER TABLE ONLY public.fullsend_schema
    ADD CONSTRAINT fullsend_schema_pkey PRIMARY KEY (version);
ALTER TABLE ONLY public.fullsend_unstarted
    ADD CONSTRAINT fullsend_unstarted_pkey PRIMARY KEY (run_id);
CREATE INDEX fullsend_holds_by_lease ON public.fullsend_holds USING btree (account_id, lease_until);
CREATE INDEX fullsend_run_labels_by_run ON public.fullsend_run_labels USING btree (run_id);
CREATE INDEX fullsend_run_models_by_run ON public.fullsend_run_models USING btree (run_id);
CREATE INDEX fullsend_run_summaries_by_start ON public.fullsend_run_summaries USING btree (started_at);
CREATE INDEX ix_fullsend_accounts_period ON public.fullsend_accounts USING btree (period);
CREATE INDEX ix_fullsend_grants_account_id ON public.fullsend_grants USING btree (account_id);

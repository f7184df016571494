BEGIN TRANSACTION;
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
INSERT INTO "fullsend_accounts" VALUES('2d2e8973832c1f16fdd4deb2ad244967','41e0f122ff6a4009c0409e6febbcc3cf','per-repo','{"repo": "api"}',1250000000,2,0);
CREATE TABLE fullsend_holds (
	run_id VARCHAR(64) NOT NULL,
	account_id VARCHAR(32) NOT NULL,
	granted_nanos BIGINT NOT NULL,
	booked_nanos BIGINT NOT NULL,
	unknown_cost INTEGER DEFAULT '0' NOT NULL,
	lease_until BIGINT NOT NULL,
	PRIMARY KEY (run_id, account_id)
);
INSERT INTO "fullsend_holds" VALUES('fs-fin-e93bd3e711f3','2d2e8973832c1f16fdd4deb2ad244967',400000000,500000000,0,0);
INSERT INTO "fullsend_holds" VALUES('fs-kil-033ae4c33761','2d2e8973832c1f16fdd4deb2ad244967',2000000000,750000000,0,1000);
CREATE TABLE fullsend_schema (
	version INTEGER NOT NULL,
	PRIMARY KEY (version)
);
INSERT INTO "fullsend_schema" VALUES(1);
CREATE INDEX ix_fullsend_accounts_period ON fullsend_accounts (period);
CREATE INDEX fullsend_holds_by_lease ON fullsend_holds (account_id, lease_until);
COMMIT;

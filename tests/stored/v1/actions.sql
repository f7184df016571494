BEGIN TRANSACTION;
CREATE TABLE actions (key TEXT PRIMARY KEY, result TEXT, expires_at REAL);
INSERT INTO "actions" VALUES('8c64ecb3b1e18b187465ae7dd45ebf2c6105cfe5b00cdf8557a9219a15f52672','{"id": 41}',9e999);
INSERT INTO "actions" VALUES('864e975edf531811e7011c0c237e618b7361f119627359fd5d169ccfeabb5276',NULL,NULL);
CREATE INDEX actions_by_expiry ON actions (expires_at);
COMMIT;
PRAGMA user_version = 1;

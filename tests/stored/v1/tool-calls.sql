BEGIN TRANSACTION;
CREATE TABLE tool_sessions (
        id TEXT PRIMARY KEY, calls INTEGER, recent TEXT, warned_of TEXT, seen_at REAL
    );
INSERT INTO "tool_sessions" VALUES('stored 1 0/0.0',1,'[1798226050.643962]','',100000000000.0);
CREATE INDEX tool_sessions_by_age ON tool_sessions (seen_at);
COMMIT;
PRAGMA user_version = 1;

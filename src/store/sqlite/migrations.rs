//! The formats of the file.

/// Entry N takes the file from format N to N + 1. Never change a released entry: add one instead.
///
/// The temporary table `opening` has the name of the state that is being opened.
pub const MIGRATIONS: &[&str] = &[FORMAT_1, FORMAT_2, FORMAT_3];

const FORMAT_1: &str = "
    CREATE TABLE secrets (name TEXT PRIMARY KEY, value BLOB NOT NULL) STRICT;
    CREATE TABLE records (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        config TEXT NOT NULL,
        shelf TEXT NOT NULL,
        server TEXT NOT NULL,
        value TEXT NOT NULL,
        UNIQUE (config, shelf, server)
    ) STRICT;
";

/// A record may belong to a user, and its value may be encrypted. Each state gets its own copy of
/// the session key, since each may have its own state key. `calls` has a row for each idempotency
/// key, whose `result` is null until the call has one.
const FORMAT_2: &str = r#"
    ALTER TABLE records RENAME TO old_records;
    CREATE TABLE records (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        state TEXT NOT NULL,
        kind TEXT NOT NULL,
        owner TEXT NOT NULL,
        name TEXT NOT NULL,
        value BLOB NOT NULL,
        UNIQUE (state, kind, owner, name)
    ) STRICT;
    CREATE INDEX records_by_name ON records (state, kind, name);
    INSERT INTO records SELECT id, config, shelf, '', server, CAST(value AS BLOB) FROM old_records;
    INSERT INTO records (state, kind, owner, name, value)
        SELECT config, 'keys', '', name, CAST('"' || lower(hex(value)) || '"' AS BLOB)
        FROM secrets, (SELECT config FROM old_records UNION SELECT state FROM opening);
    DROP TABLE old_records;
    DROP TABLE secrets;

    CREATE TABLE calls (
        id INTEGER PRIMARY KEY,
        state TEXT NOT NULL,
        key BLOB NOT NULL UNIQUE,
        owner TEXT NOT NULL,
        fingerprint BLOB NOT NULL,
        expires_at INTEGER NOT NULL,
        result BLOB
    ) STRICT;
    CREATE INDEX calls_by_expiry ON calls (expires_at);
"#;

/// The log of changes. SQLite has no stored procedures, so a row that is inserted into the view
/// `log_change` does the work of one.
const FORMAT_3: &str = "
    CREATE TABLE changes (
        state TEXT NOT NULL,
        kind TEXT NOT NULL,
        owner TEXT NOT NULL,
        name TEXT NOT NULL,
        revision INTEGER NOT NULL,
        PRIMARY KEY (state, kind, owner, name)
    ) STRICT, WITHOUT ROWID;
    CREATE INDEX changes_in_order ON changes (state, revision);

    CREATE VIEW log_change AS SELECT state, kind, owner, name FROM changes;
    CREATE TRIGGER log_change INSTEAD OF INSERT ON log_change
    WHEN new.kind NOT IN ('listings', 'vectors', 'sessions', 'detached') BEGIN
        INSERT INTO changes VALUES (new.state, new.kind, new.owner, new.name, max(
            CAST(unixepoch('subsec') * 1000000 AS INTEGER),
            coalesce((SELECT max(revision) + 1 FROM changes WHERE state = new.state), 0)
        )) ON CONFLICT DO UPDATE SET revision = excluded.revision;
    END;
    CREATE TRIGGER log_insert AFTER INSERT ON records BEGIN
        INSERT INTO log_change VALUES (new.state, new.kind, new.owner, new.name);
    END;
    CREATE TRIGGER log_update AFTER UPDATE OF value ON records BEGIN
        INSERT INTO log_change VALUES (new.state, new.kind, new.owner, new.name);
    END;
    CREATE TRIGGER log_delete AFTER DELETE ON records BEGIN
        INSERT INTO log_change VALUES (old.state, old.kind, old.owner, old.name);
    END;
";

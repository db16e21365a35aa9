//! Makes the tables, brings their format up to date, and encrypts a state that has been given a key.

use tokio_postgres::{Client, Transaction};

use super::statement::run;
use crate::store::cipher::Cipher;
use crate::store::error::Cause;
use crate::store::key::RecordKey;

/// Each format with the statements that lead to it from the one before. The numbers are those of
/// the SQLite file. Never change a released entry: add one instead.
const MIGRATIONS: &[(u32, &str)] = &[(2, FORMAT_2), (3, FORMAT_3)];
const NEWEST_FORMAT: u32 = MIGRATIONS[MIGRATIONS.len() - 1].0;

/// `records` and `calls` are as in SQLite. A row of `replicas` is a lease, and the homes that it
/// holds go with it.
pub const FORMAT_2: &str = "
    CREATE TABLE mcp_sidecar_format (version oid NOT NULL);
    INSERT INTO mcp_sidecar_format VALUES (0);

    CREATE TABLE mcp_sidecar_records (
        id bigint GENERATED ALWAYS AS IDENTITY,
        state text NOT NULL,
        kind text NOT NULL,
        owner text NOT NULL,
        name text NOT NULL,
        value bytea NOT NULL,
        PRIMARY KEY (state, kind, owner, name)
    );
    CREATE INDEX ON mcp_sidecar_records (state, kind, name);

    CREATE TABLE mcp_sidecar_calls (
        id bigint GENERATED ALWAYS AS IDENTITY,
        state text NOT NULL,
        key bytea NOT NULL,
        owner text NOT NULL,
        fingerprint bytea NOT NULL,
        expires_at bigint NOT NULL,
        result bytea,
        PRIMARY KEY (key, state)
    );
    CREATE INDEX ON mcp_sidecar_calls (expires_at);

    CREATE TABLE mcp_sidecar_replicas (
        lease bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        state text NOT NULL,
        network text NOT NULL,
        id text NOT NULL,
        address text NOT NULL,
        uses_tls boolean NOT NULL,
        secret bytea NOT NULL,
        is_draining boolean NOT NULL,
        expires_at timestamptz NOT NULL
    );
    CREATE TABLE mcp_sidecar_homes (
        key bytea PRIMARY KEY,
        lease bigint NOT NULL REFERENCES mcp_sidecar_replicas ON DELETE CASCADE,
        expires_at timestamptz NOT NULL
    );
    CREATE INDEX ON mcp_sidecar_homes (lease);
    CREATE INDEX ON mcp_sidecar_homes (expires_at);
";

/// The log of changes, and locks as rows. Owners are ordered byte by byte, as in SQLite.
///
/// The advisory lock lasts until the commit, so a reader who has seen a revision has seen all the
/// earlier ones.
const FORMAT_3: &str = r#"
    ALTER TABLE mcp_sidecar_records ALTER owner TYPE text COLLATE "C";

    CREATE TABLE mcp_sidecar_locks (
        key bytea PRIMARY KEY,
        holder bigint NOT NULL,
        expires_at timestamptz NOT NULL
    );

    CREATE TABLE mcp_sidecar_changes (
        state text NOT NULL,
        kind text NOT NULL,
        owner text NOT NULL,
        name text NOT NULL,
        revision bigint NOT NULL,
        PRIMARY KEY (state, kind, owner, name)
    );
    CREATE INDEX ON mcp_sidecar_changes (state, revision);

    CREATE OR REPLACE FUNCTION mcp_sidecar_log_change(text, text, text, text) RETURNS void LANGUAGE plpgsql AS $$
    BEGIN
        PERFORM pg_advisory_xact_lock(hashtext('mcp_sidecar_changes'), hashtext($1));
        INSERT INTO mcp_sidecar_changes
        SELECT $1, $2, $3, $4, greatest(max(revision) + 1, (extract(epoch FROM clock_timestamp()) * 1e6)::bigint)
        FROM mcp_sidecar_changes WHERE state = $1
        ON CONFLICT (state, kind, owner, name) DO UPDATE SET revision = excluded.revision;
    END $$;

    CREATE OR REPLACE FUNCTION mcp_sidecar_log_record() RETURNS trigger LANGUAGE plpgsql AS $$
    DECLARE
        changed record;
    BEGIN
        IF TG_OP = 'DELETE' THEN changed := OLD; ELSE changed := NEW; END IF;
        IF changed.kind NOT IN ('listings', 'vectors', 'sessions', 'detached') THEN
            PERFORM mcp_sidecar_log_change(changed.state, changed.kind, changed.owner COLLATE "default", changed.name);
        END IF;
        RETURN NULL;
    END $$;
    CREATE TRIGGER log_change AFTER INSERT OR UPDATE OR DELETE ON mcp_sidecar_records
    FOR EACH ROW EXECUTE FUNCTION mcp_sidecar_log_record();
"#;

/// The advisory lock under which one process at a time upgrades.
const UPGRADE_LOCK: i64 = i64::from_be_bytes(*b"mcp-sidc");

/// Runs in one transaction, so any failure leaves the database as it was.
pub async fn upgrade(client: &mut Client, state: &str, cipher: &Cipher) -> Result<(), Cause> {
    let transaction = client.transaction().await?;
    // A database that is up to date needs no lock, which a hung process may be holding.
    if version(&transaction).await? == NEWEST_FORMAT
        && !needs_encrypting(&transaction, state, cipher).await?
    {
        return Ok(());
    }
    // Nor may this one keep the others waiting if it hangs.
    (transaction.batch_execute("SET LOCAL idle_in_transaction_session_timeout = '30s'")).await?;
    run(
        &transaction,
        "SELECT pg_advisory_xact_lock($1)",
        &[&UPGRADE_LOCK],
    )
    .await?;
    migrate(&transaction).await?;
    if needs_encrypting(&transaction, state, cipher).await? {
        encrypt_records(&transaction, state, cipher).await?;
        encrypt_results(&transaction, state, cipher).await?;
    }
    Ok(transaction.commit().await?)
}

async fn migrate(transaction: &Transaction<'_>) -> Result<(), Cause> {
    let version = version(transaction).await?;
    if version > NEWEST_FORMAT {
        return Err(Cause::NewerFormat(version));
    }
    for (format, statements) in MIGRATIONS.iter().filter(|(format, _)| *format > version) {
        transaction.batch_execute(statements).await?;
        run(
            transaction,
            "UPDATE mcp_sidecar_format SET version = $1",
            &[format],
        )
        .await?;
    }
    Ok(())
}

async fn version(transaction: &Transaction<'_>) -> Result<u32, tokio_postgres::Error> {
    const EXISTS: &str =
        "SELECT FROM pg_class WHERE relname = 'mcp_sidecar_format' AND pg_table_is_visible(oid)";
    if run(transaction, EXISTS, &[]).await?.is_empty() {
        return Ok(0);
    }
    let row = transaction.query_typed_one("SELECT version FROM mcp_sidecar_format", &[]);
    row.await?.try_get(0)
}

/// Fails if the state is already encrypted, and not under this process's key.
async fn needs_encrypting(
    transaction: &Transaction<'_>,
    state: &str,
    cipher: &Cipher,
) -> Result<bool, Cause> {
    const SQL: &str =
        "SELECT value FROM mcp_sidecar_records WHERE state = $1 AND kind = 'keys' AND name = $2";
    let check = RecordKey::state_key_check();
    match run(transaction, SQL, &[&state, &check.name]).await?.first() {
        Some(row) => cipher.follow(row.try_get(0)?).map(|()| false),
        None => Ok(cipher.has_key()),
    }
}

async fn encrypt_records(
    transaction: &Transaction<'_>,
    state: &str,
    cipher: &Cipher,
) -> Result<(), Cause> {
    const ADD_CHECK: &str = "INSERT INTO mcp_sidecar_records (state, kind, owner, name, value) VALUES ($1, 'keys', '', $2, 'true')";
    const SELECT: &str =
        "SELECT kind, owner, name, value FROM mcp_sidecar_records WHERE state = $1";
    const UPDATE: &str = "UPDATE mcp_sidecar_records SET value = $5 WHERE state = $1 AND kind = $2 AND owner = $3 AND name = $4";
    // A writer locks its rows before the log of changes, and any other order could deadlock.
    transaction
        .batch_execute("LOCK mcp_sidecar_records IN EXCLUSIVE MODE")
        .await?;
    run(
        transaction,
        ADD_CHECK,
        &[&state, &RecordKey::state_key_check().name],
    )
    .await?;
    for row in run(transaction, SELECT, &[&state]).await? {
        let kind_name: &str = row.try_get(0)?;
        let Ok(kind) = kind_name.parse() else {
            continue;
        };
        let key = RecordKey {
            kind,
            owner: row.try_get(1)?,
            name: row.try_get(2)?,
        };
        let value: Vec<u8> = row.try_get(3)?;
        if cipher.would_encrypt(&key, &value) {
            let value = cipher.encode(&key, value)?;
            run(
                transaction,
                UPDATE,
                &[&state, &kind_name, &key.owner, &key.name, &value],
            )
            .await?;
        }
    }
    Ok(())
}

async fn encrypt_results(
    transaction: &Transaction<'_>,
    state: &str,
    cipher: &Cipher,
) -> Result<(), Cause> {
    // Results may be large, so only a few are in memory at a time.
    const NEXT_PAGE: &str = "SELECT key, result FROM mcp_sidecar_calls
        WHERE state = $1 AND key > $2 AND length(result) > 0 ORDER BY key LIMIT 16 FOR UPDATE";
    const UPDATE: &str = "UPDATE mcp_sidecar_calls SET result = $3 WHERE state = $1 AND key = $2";

    let mut after = Vec::<u8>::new();
    loop {
        let page = run(transaction, NEXT_PAGE, &[&state, &after]).await?;
        if page.is_empty() {
            return Ok(());
        }
        for row in page {
            let (key, result): (&[u8], Vec<u8>) = (row.try_get(0)?, row.try_get(1)?);
            let record = RecordKey::of_call(key);
            if cipher.would_encrypt(&record, &result) {
                let result = cipher.encode(&record, result)?;
                run(transaction, UPDATE, &[&state, &key, &result]).await?;
            }
            after = key.into();
        }
    }
}

//! Makes the tables, brings their format up to date, and encrypts a state that has been given a key.

use tokio_postgres::{Client, Transaction};

use crate::store::cipher::Cipher;
use crate::store::error::Cause;
use crate::store::key::RecordKey;

/// Each format with the statements that lead to it from the one before. The numbers are those of
/// the SQLite file. Never change a released entry: add one instead.
const MIGRATIONS: &[(u32, &str)] = &[(2, FORMAT_2)];
const NEWEST_FORMAT: u32 = MIGRATIONS[MIGRATIONS.len() - 1].0;

/// `records` and `calls` are as in SQLite. A row of `replicas` is a lease, and the homes that it
/// holds go with it.
const FORMAT_2: &str = "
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
    transaction
        .execute("SELECT pg_advisory_xact_lock($1)", &[&UPGRADE_LOCK])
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
        transaction
            .execute("UPDATE mcp_sidecar_format SET version = $1", &[format])
            .await?;
    }
    Ok(())
}

async fn version(transaction: &Transaction<'_>) -> Result<u32, tokio_postgres::Error> {
    const EXISTS: &str =
        "SELECT FROM pg_class WHERE relname = 'mcp_sidecar_format' AND pg_table_is_visible(oid)";
    if transaction.query_opt(EXISTS, &[]).await?.is_none() {
        return Ok(0);
    }
    transaction
        .query_one("SELECT version FROM mcp_sidecar_format", &[])
        .await?
        .try_get(0)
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
    match transaction.query_opt(SQL, &[&state, &check.name]).await? {
        Some(row) => cipher.decode(&check, row.try_get(0)?).map(|_| false),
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
        "SELECT kind, owner, name, value FROM mcp_sidecar_records WHERE state = $1 FOR UPDATE";
    const UPDATE: &str = "UPDATE mcp_sidecar_records SET value = $5 WHERE state = $1 AND kind = $2 AND owner = $3 AND name = $4";
    transaction
        .execute(ADD_CHECK, &[&state, &RecordKey::state_key_check().name])
        .await?;
    let update = transaction.prepare(UPDATE).await?;
    for row in transaction.query(SELECT, &[&state]).await? {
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
            let value = cipher.encode(&key, value);
            transaction
                .execute(
                    &update,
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
    const SELECT: &str = "SELECT key, result FROM mcp_sidecar_calls WHERE state = $1 AND length(result) > 0 FOR UPDATE";
    const UPDATE: &str = "UPDATE mcp_sidecar_calls SET result = $3 WHERE state = $1 AND key = $2";
    /// Results may be large, so only a few are in memory at a time.
    const PAGE_ROWS: i32 = 32;

    let update = transaction.prepare(UPDATE).await?;
    let results = transaction.bind(SELECT, &[&state]).await?;
    loop {
        let page = transaction.query_portal(&results, PAGE_ROWS).await?;
        if page.is_empty() {
            return Ok(());
        }
        for row in page {
            let (key, result): (&[u8], Vec<u8>) = (row.try_get(0)?, row.try_get(1)?);
            let record = RecordKey::of_call(key);
            if cipher.would_encrypt(&record, &result) {
                transaction
                    .execute(&update, &[&state, &key, &cipher.encode(&record, result)])
                    .await?;
            }
        }
    }
}

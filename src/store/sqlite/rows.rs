//! The statements on the table `records`.

use rusqlite::{Connection, OptionalExtension, Result, params_from_iter};

use crate::store::key::{Owners, RecordKey, RecordKind};

pub fn select(connection: &Connection, state: &str, key: &RecordKey) -> Result<Option<Vec<u8>>> {
    const SQL: &str =
        "SELECT value FROM records WHERE state = ? AND kind = ? AND owner = ? AND name = ?";
    let key = [state, key.kind.into(), &key.owner, &key.name];
    connection
        .prepare_cached(SQL)?
        .query_row(key, |row| row.get(0))
        .optional()
}

/// Every record of a state, but for those of a kind that this release doesn't know.
pub fn select_all(connection: &Connection, state: &str) -> Result<Vec<(RecordKey, Vec<u8>)>> {
    const SQL: &str = "SELECT kind, owner, name, value FROM records WHERE state = ? ORDER BY id";
    let mut records = Vec::new();
    for row in connection
        .prepare(SQL)?
        .query_map([state], |row| row.try_into())?
    {
        let (kind, owner, name, value): (String, _, _, _) = row?;
        if let Ok(kind) = kind.parse() {
            records.push((RecordKey { kind, owner, name }, value));
        }
    }
    Ok(records)
}

pub fn upsert(connection: &Connection, state: &str, key: &RecordKey, value: &[u8]) -> Result<()> {
    const SQL: &str = "INSERT INTO records (state, kind, owner, name, value) VALUES (?, ?, ?, ?, ?)
        ON CONFLICT DO UPDATE SET value = excluded.value WHERE value != excluded.value";
    let kind: &str = key.kind.into();
    connection
        .prepare_cached(SQL)?
        .execute((state, kind, &key.owner, &key.name, value))?;
    Ok(())
}

pub fn delete(
    connection: &Connection,
    state: &str,
    kind: RecordKind,
    Owners { first, last }: &Owners,
    name: Option<&str>,
) -> Result<usize> {
    // SQLite chooses its index by the statement, and not by the values.
    let mut sql = String::from("DELETE FROM records WHERE state = ?1 AND kind = ?2 AND owner ");
    sql += match first == last {
        true => "= ?3 AND owner = ?4",
        false => "BETWEEN ?3 AND ?4",
    };
    sql.extend(name.map(|_| " AND name = ?5"));
    let values = [state, kind.into(), first, last].into_iter().chain(name);
    connection
        .prepare_cached(&sql)?
        .execute(params_from_iter(values))
}

pub fn trim(connection: &Connection, state: &str, kind: RecordKind, kept: u32) -> Result<()> {
    const SQL: &str = "DELETE FROM records WHERE id IN (
        SELECT id FROM records WHERE state = ? AND kind = ?
        ORDER BY row_number() OVER (PARTITION BY owner ORDER BY id DESC), id DESC LIMIT -1 OFFSET ?)";
    connection.execute(SQL, (state, <&str>::from(kind), kept))?;
    Ok(())
}

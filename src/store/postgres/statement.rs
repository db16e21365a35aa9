//! Runs statements without preparing them. A connection pooler in transaction mode would lose a
//! prepared statement, and one that comes with its parameters' types takes one round trip too.

use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Error, GenericClient, Row};

pub type Parameters<'a> = &'a [&'a dyn Parameter];

/// A value that knows its type in SQL.
pub trait Parameter: ToSql + Sync {
    fn sql_type(&self) -> Type;
}

macro_rules! parameters {
    ($($sql:ident: $($rust:ty),+;)+) => {
        $($(impl Parameter for $rust {
            fn sql_type(&self) -> Type {
                Type::$sql
            }
        })+)+
    };
}

parameters! {
    BOOL: bool;
    BYTEA: &[u8], Vec<u8>, Option<&[u8]>;
    BYTEA_ARRAY: Vec<Vec<u8>>, Vec<Option<Vec<u8>>>;
    FLOAT8: f64;
    INT8: i64, Option<i64>;
    OID: u32;
    TEXT: &str, String, Option<&str>;
    TEXT_ARRAY: Vec<String>;
}

pub async fn run(
    client: &(impl GenericClient + Sync),
    sql: &str,
    parameters: Parameters<'_>,
) -> Result<Vec<Row>, Error> {
    let mut typed = Vec::<(&(dyn ToSql + Sync), Type)>::new();
    for &parameter in parameters {
        typed.push((parameter, parameter.sql_type()));
    }
    client.query_typed(sql, &typed).await
}

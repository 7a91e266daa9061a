//! Copies every row from one database to another, of either kind.

use std::path::Path;

use futures_util::TryStreamExt;
use sqlx::{AnyConnection, AssertSqlSafe, Column, Row as _, ValueRef, query};

use crate::columns::Row;
use crate::engine::{Engine, Location, Schema};
use crate::{Result, STATE, Store};

const ROWS_AT_ONCE: usize = 100;

impl Store {
    /// Writes a whole and consistent copy to an empty file, while others go on writing. It is SQLite's in any case.
    pub async fn copy_to(&self, path: &Path) -> Result<()> {
        if self.database().is_none() {
            query("VACUUM INTO $1")
                .bind(&*path.to_string_lossy())
                .execute(&self.0.engine.readers())
                .await?;
            return Ok(());
        }
        let file = Engine::open(Location::File(path.into()), &STATE).await?;
        let mut from = self.0.engine.read().await?;
        let mut to = file.write().await?;
        copy(&STATE, &mut from, &mut to).await?;
        to.commit().await?;
        // Unlike a checkpoint at the close, this says if it fails.
        query("PRAGMA journal_mode = DELETE")
            .execute(&file.writer())
            .await?;
        file.close().await;
        Ok(())
    }
}

/// What `to` had in these tables is deleted.
pub(crate) async fn copy(
    schema: &Schema,
    from: &mut AnyConnection,
    to: &mut AnyConnection,
) -> Result<()> {
    for table in schema.copied_tables.iter().rev() {
        query(AssertSqlSafe(format!("DELETE FROM {table}")))
            .execute(&mut *to)
            .await?;
    }
    for table in schema.copied_tables {
        let mut rows = query(AssertSqlSafe(format!("SELECT * FROM {table}"))).fetch(&mut *from);
        let mut batch = Vec::new();
        while let Some(row) = rows.try_next().await? {
            batch.push(row);
            if batch.len() == ROWS_AT_ONCE {
                insert(to, table, &std::mem::take(&mut batch)).await?;
            }
        }
        if !batch.is_empty() {
            insert(to, table, &batch).await?;
        }
    }
    Ok(())
}

async fn insert(to: &mut AnyConnection, table: &str, rows: &[Row]) -> Result<()> {
    let mut cells = Vec::new();
    let mut tuples = Vec::new();
    for row in rows {
        let mut tuple = Vec::new();
        for column in 0..row.len() {
            // A null from SQLite has no type, and PostgreSQL takes no parameter without the right one.
            if row.try_get_raw(column)?.is_null() {
                tuple.push("NULL".into());
            } else {
                cells.push((row, column));
                tuple.push(format!("${}", cells.len()));
            }
        }
        tuples.push(format!("({})", tuple.join(", ")));
    }
    let names: Vec<&str> = rows[0].columns().iter().map(Column::name).collect();
    let sql = format!(
        "INSERT INTO {table} ({}) VALUES {}",
        names.join(", "),
        tuples.join(", ")
    );
    let mut insert = query(AssertSqlSafe(sql)).persistent(false);
    for (row, column) in cells {
        insert = match (
            row.try_get::<i64, _>(column),
            row.try_get::<&str, _>(column),
        ) {
            (Ok(number), _) => insert.bind(number),
            (_, Ok(text)) => insert.bind(text),
            _ => insert.bind(row.try_get::<Vec<u8>, _>(column)?),
        };
    }
    insert.execute(to).await?;
    Ok(())
}

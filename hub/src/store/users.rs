//! Users, by the hashes of their tokens.

use sqlx::{Row as _, query};

use super::{Row, Topic, Tx, required};
use crate::error::Result;
use crate::roles::UserRole;

#[derive(Clone, Debug)]
pub struct UserRecord {
    pub name: String,
    pub role: UserRole,
    pub hash: String,
}

impl Tx {
    pub async fn users(&mut self) -> Result<Vec<UserRecord>> {
        query("SELECT * FROM users ORDER BY name").fetch_all(&mut *self.db).await?.iter().map(read).collect()
    }

    pub async fn user(&mut self, name: &str) -> Result<Option<UserRecord>> {
        self.one_user("SELECT * FROM users WHERE name = $1", name).await
    }

    pub async fn user_with(&mut self, hash: &str) -> Result<Option<UserRecord>> {
        self.one_user("SELECT * FROM users WHERE hash = $1", hash).await
    }

    pub async fn save_user(&mut self, user: &UserRecord) -> Result<()> {
        let sql = "INSERT INTO users VALUES ($1, $2, $3) ON CONFLICT (name) DO UPDATE SET role = $2, hash = $3";
        query(sql).bind(&user.name).bind(user.role.to_string()).bind(&user.hash).execute(&mut *self.db).await?;
        self.touched.push(Topic::Users);
        Ok(())
    }

    pub async fn delete_user(&mut self, name: &str) -> Result<()> {
        query("DELETE FROM users WHERE name = $1").bind(name).execute(&mut *self.db).await?;
        self.touched.push(Topic::Users);
        Ok(())
    }

    async fn one_user(&mut self, sql: &'static str, value: &str) -> Result<Option<UserRecord>> {
        query(sql).bind(value).fetch_optional(&mut *self.db).await?.as_ref().map(read).transpose()
    }
}

fn read(row: &Row) -> Result<UserRecord> {
    Ok(UserRecord {
        name: row.try_get("name")?,
        role: required(row, "role", UserRole::named)?,
        hash: row.try_get("hash")?,
    })
}

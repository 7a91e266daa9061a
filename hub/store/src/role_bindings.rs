//! Which groups and subjects of which issuers have a role.

use postern_model::{RoleBinding, RoleHolder};
use sqlx::{Row as _, query};

use crate::columns::{Columns, Row, parse};
use crate::{Change, ReadTx, Result, WriteTx};

impl ReadTx {
    /// Oldest first.
    pub async fn role_bindings(&mut self) -> Result<Vec<RoleBinding>> {
        let select = query("SELECT * FROM role_bindings ORDER BY created_at, id");
        select
            .fetch_all(&mut *self.db)
            .await?
            .iter()
            .map(read)
            .collect()
    }
}

impl WriteTx {
    pub async fn add_role_binding(&mut self, binding: &RoleBinding) -> Result<()> {
        let sql = "INSERT INTO role_bindings (id, role, cluster, issuer, group_name, subject, created_by, created_at)
                   VALUES ($1, $2, $3, $4, $5, $6, $7, $8)";
        let (group, subject) = match &binding.holder {
            RoleHolder::Group(group) => (Some(group), None),
            RoleHolder::Subject(subject) => (None, Some(subject)),
        };
        query(sql)
            .bind(&binding.id)
            .bind(binding.role.to_string())
            .bind(binding.cluster.as_deref())
            .bind(&binding.issuer)
            .bind(group)
            .bind(subject)
            .bind(&binding.created_by)
            .bind(binding.created_at.0)
            .execute(&mut *self.db)
            .await?;
        Ok(())
    }

    pub async fn delete_role_binding(&mut self, id: &str) -> Result<()> {
        query("DELETE FROM role_bindings WHERE id = $1")
            .bind(id)
            .execute(&mut *self.db)
            .await?;
        self.changes.push(Change::Users);
        Ok(())
    }
}

fn read(row: &Row) -> Result<RoleBinding> {
    let holder = match row.try_get("group_name")? {
        Some(group) => RoleHolder::Group(group),
        None => RoleHolder::Subject(row.try_get("subject")?),
    };
    Ok(RoleBinding {
        id: row.try_get("id")?,
        role: row.required("role", parse)?,
        cluster: row.optional_id("cluster")?,
        issuer: row.try_get("issuer")?,
        holder,
        created_by: row.try_get("created_by")?,
        created_at: row.time("created_at")?,
    })
}

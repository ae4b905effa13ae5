//! Streams a table's rows for an audit.

use std::pin::pin;
use std::time::Duration;

use futures_util::TryStreamExt;
use weirline::Failure;

use super::{PostgresSink, broken, catalog};
use crate::sql::books::Books;
use crate::sql::cell::Type;
use crate::sql::quoted;
use crate::sql::table::Column;

const PATIENCE: Duration = Duration::from_secs(24 * 60 * 60);

impl PostgresSink {
    /// Reads the table beside its records, by the fields `key`, with the money in the field `sum`.
    /// This and the reading block.
    pub fn books(&self, key: &[String], sum: Option<&str>) -> Result<Books, Failure> {
        let target = self.server.ask(async |client| {
            let name = catalog::find(client, &self.options.table).await?;
            catalog::describe(client, name, &self.options, None).await
        })?;
        let server = self.server.clone();
        Books::new(target.table, key, sum, move |name, columns, visit| {
            let as_bytes = |column: &&Column| match column.kind {
                Type::Bytes => quoted(&column.name),
                _ => format!("convert_to({}::text, 'UTF8')", quoted(&column.name)),
            };
            let list = Vec::from_iter(columns.iter().map(as_bytes)).join(", ");
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(async {
                let connection = server.connect(PATIENCE).await?;
                let client = &connection.client;
                let settings = "SET timezone = 'UTC'; SET datestyle = 'ISO'; BEGIN READ ONLY";
                client.batch_execute(settings).await.map_err(broken)?;
                let rows = client.query_raw(&format!("SELECT {list} FROM {name}"), [0; 0]).await;
                let mut rows = pin!(rows.map_err(broken)?);
                while let Some(row) = rows.try_next().await.map_err(broken)? {
                    visit(&Vec::from_iter((0..columns.len()).map(|at| row.get(at))))?;
                }
                Ok(())
            })
        })
    }
}

//! Reads a table's columns and the role's rights from the server's catalog.

use tokio_postgres::Client;
use tokio_postgres::types::Type as PgType;
use weirline::Failure;

use super::{broken, ledger};
use crate::sql::cell::Type;
use crate::sql::table::{Column, Table};
use crate::sql::{Delivery, Mode, OnConflict, SqlOptions, quoted};

pub(super) struct Target {
    pub(super) table: Table,
    /// Changes whenever the columns do.
    pub(super) shape: String,
    /// COPY passes rules by, and is refused by views and row security.
    pub(super) takes_copy: bool,
}

const COLUMNS: &str = "
    SELECT attname::text, atttypid, atttypmod, atthasdef OR attidentity <> '',
           attidentity <> '' OR coalesce(pg_get_expr(adbin, adrelid) LIKE 'nextval(%', false),
           EXISTS (SELECT FROM pg_index WHERE indrelid = attrelid AND indisprimary
                   AND attnum = ANY (indkey[:indnkeyatts - 1]))
    FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped
      AND attgenerated = '' AND attidentity <> 'a'
    ORDER BY attnum";

const TYPE: &str = "
    SELECT typname::text, typtype::text, typbasetype, typtypmod, typdefault IS NOT NULL,
           CASE typcategory WHEN 'A' THEN typelem END
    FROM pg_type WHERE oid = $1";

/// `schema.table`, with each part quoted unless it is already.
pub(super) fn quoted_name(table: &str) -> String {
    if table.contains('"') {
        table.into()
    } else {
        table.split('.').map(quoted).collect::<Vec<_>>().join(".")
    }
}

/// The table's name as the server quotes it. It is looked for as written, and then as SQL folds it.
pub(super) async fn find(client: &Client, table: &str) -> Result<String, Failure> {
    for name in [quoted_name(table), quoted_name(&table.to_ascii_lowercase())] {
        if let Some(found) =
            client.query_one("SELECT to_regclass($1)::text", &[&name]).await.map_err(broken)?.get(0)
        {
            return Ok(found);
        }
    }
    Err(Failure::unavailable(format!(
        "there is no table {}; create it, or check its name and schema",
        quoted_name(table)
    )))
}

pub(super) async fn shape(client: &Client, name: &str) -> Result<String, tokio_postgres::Error> {
    let query = "SELECT array_agg((attrelid, attname, atttypid, atttypmod, atthasdef, attidentity) ORDER BY attnum)::text
                 FROM pg_attribute WHERE attrelid = to_regclass($1) AND attnum > 0";
    Ok(client.query_typed(query, &[(&name, PgType::TEXT)]).await?[0]
        .get::<_, Option<_>>(0)
        .unwrap_or_default())
}

pub(super) async fn describe(
    client: &Client,
    name: String,
    options: &SqlOptions,
    earlier: Option<&Table>,
) -> Result<Target, Failure> {
    let mut columns = Vec::new();
    for row in client.query(COLUMNS, &[&name]).await.map_err(broken)? {
        let (kind, type_has_default) =
            type_of(client, row.get(1), row.get(2)).await.map_err(broken)?;
        columns.push(Column {
            name: row.get(0),
            kind,
            has_default: row.get(3) || type_has_default,
            is_serial: row.get(4),
            is_key: row.get(5),
        });
    }
    let query = "SELECT relkind IN ('r', 'p') AND NOT relrowsecurity AND NOT relhasrules FROM pg_class WHERE oid = to_regclass($1)";
    let takes_copy = client.query_one(query, &[&name]).await.map_err(broken)?.get(0);
    let shape = shape(client, &name).await.map_err(broken)?;
    Ok(Target { table: Table::new(name, columns, options, earlier)?, shape, takes_copy })
}

/// Also says whether a domain gives it a default.
async fn type_of(
    client: &Client,
    oid: u32,
    modifier: i32,
) -> Result<(Type, bool), tokio_postgres::Error> {
    let row = client.query_one(TYPE, &[&oid]).await?;
    let places = u32::try_from(modifier).unwrap_or(6);
    let kind = match (row.get(0), row.get(1), row.get::<_, Option<u32>>(5)) {
        (_, "d", _) => {
            return Ok((Box::pin(type_of(client, row.get(2), row.get(3))).await?.0, row.get(4)));
        }
        (_, _, Some(oid)) => {
            Type::Array { of: Box::pin(type_of(client, oid, modifier)).await?.0.into(), oid }
        }
        (_, "e", _) | ("text" | "citext", ..) => Type::Text(None),
        ("varchar" | "bpchar", ..) => Type::Text(usize::try_from(modifier - 4).ok()),
        ("int2", ..) => Type::Integer { bits: 16 },
        ("int4", ..) => Type::Integer { bits: 32 },
        ("int8", ..) => Type::Integer { bits: 64 },
        // The scale is a signed number of eleven bits.
        ("numeric", ..) => Type::Numeric(
            (modifier >= 4)
                .then(|| (((modifier - 4) >> 16).into(), ((modifier - 4) << 21 >> 21).into())),
        ),
        ("float4", ..) => Type::Float4,
        ("float8", ..) => Type::Float8,
        ("bool", ..) => Type::Boolean,
        ("uuid", ..) => Type::Uuid,
        ("date", ..) => Type::Date,
        ("time", ..) => Type::Time(places),
        ("timestamp", ..) => Type::LocalTimestamp(places),
        ("timestamptz", ..) => Type::Instant(places),
        (name @ ("json" | "jsonb"), ..) => Type::Json { binary: name == "jsonb" },
        ("bytea", ..) => Type::Bytes,
        (name, ..) => Type::Unsupported(name.into()),
    };
    Ok((kind, false))
}

/// What the sink must be allowed to do to its table.
pub(super) fn rights(options: &SqlOptions) -> &'static [&'static str] {
    match (options.mode, options.on_conflict) {
        (Mode::Insert, OnConflict::Reject) => &["INSERT"],
        (Mode::Insert, OnConflict::Skip) => &["SELECT", "INSERT"],
        (Mode::Upsert, _) => &["SELECT", "INSERT", "UPDATE", "DELETE"],
    }
}

pub(super) async fn problems(
    client: &Client,
    options: &SqlOptions,
) -> Result<Vec<String>, Failure> {
    let (mut problems, mut needs) = (Vec::new(), Vec::new());
    match find(client, &options.table).await {
        Ok(name) => {
            problems.extend(
                describe(client, name.clone(), options, None)
                    .await
                    .err()
                    .map(|failure| failure.to_string()),
            );
            let sequences = "SELECT name FROM (SELECT pg_get_serial_sequence($1, attname) AS name FROM pg_attribute
                             WHERE attrelid = to_regclass($1) AND atthasdef) AS serial
                             WHERE NOT has_sequence_privilege(name, 'USAGE')";
            let unusable = client.query(sequences, &[&name]).await.map_err(broken)?;
            problems.extend(unusable.iter().map(|row| {
                format!("the role lacks USAGE on sequence {}; grant it", row.get::<_, &str>(0))
            }));
            needs.push((name, rights(options)));
        }
        Err(failure) => problems.push(failure.to_string()),
    }
    if options.delivery == Delivery::ExactlyOnce {
        let may_create = "SELECT coalesce(has_schema_privilege(current_schema(), 'CREATE'), false)";
        if ledger::exists(client).await? {
            needs.extend(
                ["weirline_ledger", "weirline_unapplied"]
                    .map(|name| (name.into(), &["SELECT", "INSERT", "UPDATE", "DELETE"][..])),
            );
        } else if !client.query_one(may_create, &[]).await.map_err(broken)?.get::<_, bool>(0) {
            problems.push("the ledger's tables are missing, and the role may not create them; `weirline init --print sql` shows how".into());
        }
    }
    for (table, right) in
        needs.iter().flat_map(|(table, rights)| rights.iter().map(move |right| (table, right)))
    {
        if !client
            .query_one("SELECT has_table_privilege($1::text, $2)", &[table, right])
            .await
            .map_err(broken)?
            .get::<_, bool>(0)
        {
            problems.push(format!("the role lacks {right} on {table}; grant it"));
        }
    }
    Ok(problems)
}

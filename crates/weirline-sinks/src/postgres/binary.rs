//! Cells in PostgreSQL's binary format, for COPY and for parameters alike.

use bytes::{BufMut, BytesMut};
use jiff::civil::{Date, DateTime, Time};
use tokio_postgres::types::{IsNull, ToSql, Type as PgType, to_sql_checked};
use weirline_rules::Decimal;

use crate::sql::cell::{Cell, Type};

const EPOCH: DateTime = Date::constant(2000, 1, 1).at(0, 0, 0, 0);
const EPOCH_IN_UNIX_MICROSECONDS: i64 = 946_684_800_000_000;
const MOST_PLACES: i64 = 16_383;

/// A cell as a statement's parameter.
#[derive(Debug)]
pub(super) struct Parameter<'a>(pub(super) &'a Type, pub(super) &'a Cell<'a>);

impl ToSql for Parameter<'_> {
    fn to_sql(
        &self,
        _: &PgType,
        out: &mut BytesMut,
    ) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        put(self.0, self.1, out);
        Ok(if matches!(self.1, Cell::Null) { IsNull::Yes } else { IsNull::No })
    }

    // The cell was made for its column's type, which the transaction's lock keeps as it is.
    fn accepts(_: &PgType) -> bool {
        true
    }

    to_sql_checked!();
}

#[inline(always)]
pub(super) fn put_with_length(kind: &Type, cell: &Cell<'_>, out: &mut BytesMut) {
    let at = out.len();
    out.put_i32(-1);
    if !matches!(cell, Cell::Null) {
        put(kind, cell, out);
        let length = (out.len() - at - 4) as i32;
        out[at..at + 4].copy_from_slice(&length.to_be_bytes());
    }
}

#[inline(always)]
pub(super) fn put(kind: &Type, cell: &Cell<'_>, out: &mut BytesMut) {
    match (cell, kind) {
        (Cell::Null | Cell::Default, _) => {}
        (Cell::Boolean(flag), _) => out.put_u8((*flag).into()),
        (Cell::Integer(number), Type::Integer { bits: 16 }) => out.put_i16(*number as i16),
        (Cell::Integer(number), Type::Integer { bits: 32 }) => out.put_i32(*number as i32),
        (Cell::Integer(number), _) => out.put_i64(*number),
        (Cell::Float(number), Type::Float4) => out.put_f32(*number as f32),
        (Cell::Float(number), _) => out.put_f64(*number),
        (Cell::Numeric(number), _) => put_numeric(number, out),
        (Cell::Text(text), _) => {
            if let Type::Json { binary: true } = kind {
                out.put_u8(1);
            }
            out.extend_from_slice(text.as_bytes());
        }
        (Cell::Bytes(bytes), _) => out.extend_from_slice(bytes),
        (Cell::Uuid(id), _) => out.extend_from_slice(id.as_bytes()),
        (Cell::Date(date), _) => {
            out.put_i32((date.duration_since(EPOCH.date()).as_hours() / 24) as i32)
        }
        (Cell::Time(time), _) => {
            out.put_i64(time.duration_since(Time::midnight()).as_micros() as i64)
        }
        (Cell::Local(local), _) => out.put_i64(local.duration_since(EPOCH).as_micros() as i64),
        (Cell::Instant(instant), _) => {
            out.put_i64(instant.as_microsecond() - EPOCH_IN_UNIX_MICROSECONDS)
        }
        (Cell::Array(_), Type::Array { of, oid }) => {
            let dimensions = cell.dimensions();
            out.put_i32(dimensions.len() as i32);
            // The server works out for itself whether there are nulls.
            out.put_i32(0);
            out.put_u32(*oid);
            for length in dimensions {
                out.put_i32(length as i32);
                out.put_i32(1);
            }
            put_items(of, cell, out);
        }
        (Cell::Array(_), _) => unreachable!("only an array column gives an array"),
    }
}

fn put_items(of: &Type, cell: &Cell<'_>, out: &mut BytesMut) {
    match cell {
        Cell::Array(items) => items.iter().for_each(|item| put_items(of, item, out)),
        item => put_with_length(of, item, out),
    }
}

/// Groups of four digits, counted from the point.
fn put_numeric(number: &Decimal, out: &mut BytesMut) {
    let highest = number.magnitude() - 1;
    let groups = (-number.scale()).div_euclid(4)..=highest.div_euclid(4);
    let digit = |power: i64| {
        usize::try_from(highest - power)
            .ok()
            .and_then(|at| number.digits().get(at))
            .map_or(0, |&digit| i16::from(digit))
    };
    out.put_u16(groups.clone().count() as u16);
    out.put_i16(*groups.end() as i16);
    out.put_u16(if number.is_negative() { 0x4000 } else { 0 });
    out.put_u16(number.written_scale().min(MOST_PLACES) as u16);
    for group in groups.rev() {
        out.put_i16((0..4).rev().fold(0, |sum, place| sum * 10 + digit(group * 4 + place)));
    }
}

//! Appends rows with a binary COPY.

use std::pin::pin;

use bytes::{BufMut, Bytes, BytesMut};
use futures_util::SinkExt;
use tokio_postgres::{Client, Error};
use weirline::{Failure, Record};

use super::binary::put_with_length;
use crate::sql::cell::{Cell, RowWriter, Type};
use crate::sql::table::Table;

const SIGNATURE: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
/// The client sends a piece at a time, and the server starts on the first.
const PIECE: usize = 128 << 10;

pub(super) struct CopyRows {
    /// The places of the columns that take their defaults.
    left_out: Vec<usize>,
    pieces: Vec<Bytes>,
}

/// The piece that is being filled, and what is known of its last row.
struct Piece {
    bytes: BytesMut,
    column: usize,
    left_out: Vec<usize>,
}

impl RowWriter<'_> for Piece {
    #[inline(always)]
    fn put(&mut self, kind: &Type, cell: Cell<'_>) {
        match cell.is_given() {
            true => put_with_length(kind, &cell, &mut self.bytes),
            false => self.left_out.push(self.column),
        }
        self.column += 1;
    }
}

impl Piece {
    fn add_row(&mut self, table: &Table, record: &Record) -> Result<(), Failure> {
        let start = self.bytes.len();
        self.bytes.put_i16(0);
        self.column = 0;
        self.left_out.clear();
        table.fill_row(record, self)?;
        let width = (self.column - self.left_out.len()) as i16;
        self.bytes[start..start + 2].copy_from_slice(&width.to_be_bytes());
        Ok(())
    }
}

impl CopyRows {
    /// For a table that only appends. Nothing if there are no rows, or they differ in which columns
    /// take their defaults.
    pub(super) fn encode(
        table: &Table,
        records: &[Record],
        chosen: &[bool],
    ) -> Result<Option<Self>, Failure> {
        let (mut left_out, mut is_uniform, mut pieces) = (None, true, Vec::new());
        let mut piece = Piece { bytes: SIGNATURE.into(), column: 0, left_out: Vec::new() };
        table.fit_each(records, chosen, |record| {
            piece.add_row(table, record)?;
            is_uniform &=
                piece.left_out.iter().eq(&*left_out.get_or_insert_with(|| piece.left_out.clone()));
            if piece.bytes.len() >= PIECE {
                let next = BytesMut::with_capacity(PIECE + 1024);
                pieces.push(std::mem::replace(&mut piece.bytes, next).freeze());
            }
            Ok(())
        })?;
        piece.bytes.put_i16(-1);
        pieces.push(piece.bytes.freeze());
        Ok(left_out.filter(|_| is_uniform).map(|left_out| Self { left_out, pieces }))
    }

    pub(super) async fn send(self, client: &Client, table: &Table) -> Result<usize, Error> {
        let given = table.columns.iter().enumerate().filter(|(at, _)| !self.left_out.contains(at));
        let names = Table::names(given.map(|(_, column)| column));
        let statement = format!("COPY {} ({names}) FROM STDIN (FORMAT binary)", table.name);
        let mut stream = pin!(client.copy_in(&statement).await?);
        for piece in self.pieces {
            stream.feed(piece).await?;
        }
        Ok(stream.finish().await? as usize)
    }
}

//! Parquet. Only the columns that are asked for are read, a page at a time.

use std::borrow::Cow;
use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::schema::types::Type;

use super::formats::Sink;
use super::shape::{Cells, Shape};
use crate::Error;

/// `most` bounds the bytes of those columns, unpacked.
pub(super) fn read(file: File, shape: &Shape, most: u64, sink: Sink) -> Result<(), Error> {
    // The crate panics on some damaged files.
    catch_unwind(AssertUnwindSafe(|| rows(file, shape, most, sink)))
        .unwrap_or_else(|_| Err(Error::Parquet("it is damaged".to_owned())))
}

fn rows(file: File, shape: &Shape, most: u64, sink: Sink) -> Result<(), Error> {
    let failed = |error: ParquetError| Error::Parquet(error.to_string());
    let reader = SerializedFileReader::new(file).map_err(failed)?;
    let schema = reader.metadata().file_metadata().schema();
    let names = Vec::from_iter(schema.get_fields().iter().map(|it| it.name().to_owned()));
    let (text_at, id_at) = shape.columns(&names)?;
    let wanted = [Some(text_at), id_at.filter(|&at| at != text_at)].into_iter().flatten();
    let fields = Vec::from_iter(wanted.map(|at| Arc::clone(&schema.get_fields()[at])));
    if let Some(nested) = fields.iter().find(|field| !field.is_primitive()) {
        return Err(Error::NestedColumn(nested.name().to_owned()));
    }
    let chunks = reader.metadata().row_groups().iter().flat_map(|group| group.columns());
    let chunks =
        chunks.filter(|it| fields.iter().any(|field| it.column_path().parts() == [field.name()]));
    if chunks.fold(0, |sum: u64, it| sum.saturating_add_signed(it.uncompressed_size())) > most {
        return Err(Error::TooLarge(most));
    }

    let projection = Type::group_type_builder(schema.name()).with_fields(fields).build();
    let (rows, mut bytes) = (reader.get_row_iter(Some(projection.map_err(failed)?)), 0);
    for (number, row) in (1..).zip(rows.map_err(failed)?) {
        let row = row.map_err(failed)?;
        let cells = Vec::from_iter(row.get_column_iter().map(|(_, field)| plain(field)));
        let text = cells.first().map_or(&[][..], |cell| cell);
        let id = id_at.and(cells.last()).map(|cell| &cell[..]);
        // A dictionary can make a small column stand for much text.
        bytes += cells.iter().map(|cell| cell.len() as u64).sum::<u64>();
        if bytes > most {
            return Err(Error::TooLarge(most));
        }
        sink(shape.of_cells(Cells { number, line: number, text, id, problem: None }))?;
    }
    Ok(())
}

fn plain(field: &Field) -> Cow<'_, [u8]> {
    match field {
        Field::Null => Cow::default(),
        Field::Str(text) => text.as_bytes().into(),
        Field::Bytes(bytes) => bytes.data().into(),
        other => other.to_string().into_bytes().into(),
    }
}

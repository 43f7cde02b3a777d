//! Where each row stands, in four bytes a row.

use std::collections::BTreeMap;

/// Another program may number its rows far apart.
const PAGE_ROWS: usize = 64;
const PAGE_BYTES: usize = 8 + 4 * PAGE_ROWS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Queued = 1,
    Succeeded,
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub state: State,
    pub round: u32,
}

#[derive(Clone, Default)]
pub(crate) struct Table(BTreeMap<u64, [u32; PAGE_ROWS]>);

impl Table {
    pub fn get(&self, row: u64) -> Option<Entry> {
        entry(self.0.get(&(row / PAGE_ROWS as u64))?[row as usize % PAGE_ROWS])
    }

    pub fn set(&mut self, row: u64, entry: Option<Entry>) {
        let page = self.0.entry(row / PAGE_ROWS as u64).or_insert([0; PAGE_ROWS]);
        page[row as usize % PAGE_ROWS] = entry.map_or(0, |it| it.round << 2 | it.state as u32);
    }

    pub fn entries(&self) -> impl Iterator<Item = (u64, Entry)> {
        self.0.iter().flat_map(|(page, cells)| {
            let row = move |at: usize| page.wrapping_mul(PAGE_ROWS as u64) + at as u64;
            cells.iter().enumerate().filter_map(move |(at, &cell)| Some((row(at), entry(cell)?)))
        })
    }

    pub fn write(&self, bytes: &mut Vec<u8>) {
        for (page, cells) in &self.0 {
            bytes.extend(page.to_le_bytes());
            cells.iter().for_each(|cell| bytes.extend(cell.to_le_bytes()));
        }
    }

    pub fn read(bytes: &[u8]) -> Self {
        let page = |bytes: &[u8; PAGE_BYTES]| {
            let (number, cells) = bytes.split_first_chunk()?;
            let cells = cells.as_chunks().0;
            Some((
                u64::from_le_bytes(*number),
                std::array::from_fn(|at| u32::from_le_bytes(cells[at])),
            ))
        };
        Self(bytes.as_chunks().0.iter().filter_map(page).collect())
    }
}

fn entry(cell: u32) -> Option<Entry> {
    let states = [None, Some(State::Queued), Some(State::Succeeded), Some(State::Failed)];
    Some(Entry { state: states[cell as usize % 4]?, round: cell >> 2 })
}

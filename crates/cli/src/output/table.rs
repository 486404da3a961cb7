//! Columns for people. Cells must already be escaped.

use std::io;

use exoscope_overhead::report::Table;
use unicode_width::UnicodeWidthStr;

use super::diagnostics::BOLD;
use super::escaped;

/// A wider cell puts its own row out of line, so that one long name does not widen every row.
const WIDEST: usize = 128;

/// A heading, and the side to which its cells keep.
#[derive(Clone, Copy)]
pub enum Column<'a> {
    Left(&'a str),
    Right(&'a str),
}

/// A table of a report, with its title and its remarks, and with its cells escaped.
pub fn titled(table: &Table) -> String {
    let escape = |cells: &Vec<String>| Vec::from_iter(cells.iter().map(|cell| escaped(cell)));
    let headings = escape(&table.headings);
    let columns = headings.iter().enumerate().map(|(index, heading)| {
        if index < table.labels { Column::Left(heading) } else { Column::Right(heading) }
    });
    let lines = lines(&Vec::from_iter(columns), &Vec::from_iter(table.rows.iter().map(escape)));
    let remarks: String = table.remarks.iter().map(|remark| format!("{remark}\n")).collect();
    format!("\n{}\n{}{remarks}", table.title, lines.concat())
}

pub fn print(columns: &[Column], rows: &[Vec<String>]) -> io::Result<()> {
    lines(columns, rows).iter().try_for_each(|part| super::print(part))
}

/// The headings, which have a style, and the rows.
fn lines(columns: &[Column], rows: &[Vec<String>]) -> [String; 2] {
    let headings: Vec<String> =
        columns.iter().map(|(Column::Left(name) | Column::Right(name))| name.to_string()).collect();
    let widths: Vec<usize> = (0..columns.len())
        .map(|index| {
            let widths = rows.iter().chain([&headings]).map(|row| row[index].width());
            widths.filter(|&width| width <= WIDEST).max().unwrap_or(0)
        })
        .collect();
    let line = |row: &[String]| {
        let mut line = String::new();
        for (index, (cell, column)) in row.iter().zip(columns).enumerate() {
            let padding = || " ".repeat(widths[index].saturating_sub(cell.width()));
            match column {
                Column::Right(_) => line += &(padding() + cell + "  "),
                Column::Left(_) if index + 1 == columns.len() => line += cell,
                Column::Left(_) => line += &format!("{cell}{}  ", padding()),
            }
        }
        line.trim_end().to_owned()
    };
    [
        format!("{BOLD}{}{BOLD:#}\n", line(&headings)),
        rows.iter().map(|row| line(row) + "\n").collect(),
    ]
}

//! A table with a name for each row.

use std::fmt;

/// A figure beside its target.
pub fn verdict(figure: f64, most: f64) -> String {
    let outcome = if figure <= most { "met" } else { "MISSED" };
    format!("{figure:.2} (target: at most {most}, {outcome})")
}

/// By how many percent the first is longer.
pub fn excess(time: u64, baseline: u64) -> f64 {
    100.0 * (time as f64 / baseline as f64 - 1.0)
}

pub struct Table {
    title: String,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(title: impl Into<String>, columns: impl IntoIterator<Item = impl ToString>) -> Self {
        let head =
            [String::new()].into_iter().chain(columns.into_iter().map(|name| name.to_string()));
        Self { title: title.into(), rows: vec![head.collect()] }
    }

    /// Adds a cell to a row, which is made if it is new.
    pub fn add(&mut self, row: &str, value: f64) {
        if self.rows.iter().all(|cells| cells[0] != row) {
            self.rows.push(vec![row.into()]);
        }
        let decimals = if value.abs() < 9.95 && value.fract() != 0.0 { 1 } else { 0 };
        self.rows
            .iter_mut()
            .filter(|cells| cells[0] == row)
            .for_each(|cells| cells.push(format!("{value:.decimals$}")));
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |column: usize| {
            self.rows
                .iter()
                .filter_map(|cells| cells.get(column))
                .map(String::len)
                .max()
                .unwrap_or(0)
        };
        writeln!(f, "\n{}", self.title)?;
        for cells in &self.rows {
            write!(f, "  {:1$}", cells[0], width(0))?;
            (1..cells.len())
                .try_for_each(|column| write!(f, "  {:>1$}", cells[column], width(column)))?;
            writeln!(f)?;
        }
        Ok(())
    }
}

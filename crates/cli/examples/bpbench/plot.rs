//! A box plot for each workload. A box spans the quartiles, and its whiskers the 5th and 95th centiles.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::rig::Holder;
use super::table::quantile;
use super::{Row, WORKLOADS};

const FONT: (&str, u32) = ("sans-serif", 16);
const OURS: RGBColor = RGBColor(0x00, 0x72, 0xb2);
const OTHERS: RGBColor = RGBColor(0xd5, 0x5e, 0x00);

pub fn draw(path: &Path, title: &str, rows: &[Row], (ticks, unit): (f64, &str)) -> Result<()> {
    let height = 100 + 22 * rows.len() as u32;
    let page =
        SVGBackend::new(path, (900, 40 + height * WORKLOADS.len() as u32)).into_drawing_area();
    page.fill(&WHITE)?;
    let panels = page.titled(title, ("sans-serif", 24))?.split_evenly((WORKLOADS.len(), 1));
    for (index, panel) in panels.iter().enumerate() {
        let quantiles = |row: &Row| {
            [0.05, 0.25, 0.5, 0.75, 0.95]
                .map(|share| quantile(&row.samples[index], share).unwrap_or(0.0) / ticks)
        };
        let shown: Vec<(&Row, [f64; 5])> = rows
            .iter()
            .rev()
            .filter(|row| !row.samples[index].is_empty())
            .map(|row| (row, quantiles(row)))
            .collect();
        let widest = shown.iter().map(|(_, points)| points[4]).fold(f64::MIN_POSITIVE, f64::max);
        let mut chart = ChartBuilder::on(panel)
            .caption(WORKLOADS[index], ("sans-serif", 20))
            .margin(8)
            .margin_left(200)
            .margin_right(50)
            .x_label_area_size(44)
            .build_cartesian_2d(0.0..widest * 1.05, -0.6..shown.len() as f64 - 0.4)?;
        let label = |value: &f64| format!("{}", (value * 1000.0).round() / 1000.0);
        chart
            .configure_mesh()
            .disable_y_mesh()
            .max_light_lines(0)
            .x_labels(6)
            .x_label_formatter(&label)
            .x_desc(unit)
            .label_style(FONT)
            .draw()?;
        for (line, &(row, [low, first, median, third, high])) in shown.iter().enumerate() {
            let (y, colour) = (
                line as f64,
                if matches!(row.holder, Some(Holder::Ours(_))) { OURS } else { OTHERS },
            );
            let area = chart.plotting_area();
            area.draw(&PathElement::new([(low, y), (high, y)], colour))?;
            area.draw(&Rectangle::new(
                [(first, y - 0.3), (third, y + 0.3)],
                colour.mix(0.4).filled(),
            ))?;
            area.draw(&PathElement::new(
                [(median, y - 0.35), (median, y + 0.35)],
                colour.stroke_width(2),
            ))?;
            let (x, y) = chart.backend_coord(&(0.0, y));
            page.draw_text(
                &row.name,
                &TextStyle::from(FONT).pos(Pos::new(HPos::Right, VPos::Center)),
                (x - 8, y),
            )?;
        }
    }
    Ok(page.present()?)
}

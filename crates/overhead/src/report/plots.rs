//! The page's plots, as SVG. The library escapes their text.

use std::ops::Range;

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::tables::time;
use super::{Outcome, Report, Slowdown};
use crate::Mode;

pub(super) const OURS: RGBColor = RGBColor(0x00, 0x72, 0xb2);
pub(super) const BASELINES: RGBColor = RGBColor(0xd5, 0x5e, 0x00);
pub(super) const OTHERS: RGBColor = RGBColor(0x55, 0x55, 0x55);
const GRID: RGBColor = RGBColor(0xe6, 0xe6, 0xe6);
const FONT: (&str, u32) = ("sans-serif", 16);
const ROW: u32 = 24;
const LONGEST_LABEL: usize = 16;
/// An interval that reaches past this, and far past every point, runs off the plot.
const FARTHEST_PERCENT: f64 = 150.0;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

/// What a point's height stands for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cost {
    Slowdown,
    Processor,
}

/// A row for each mode, with its slowdown and the interval of that. The band is the control's.
pub(super) fn slowdowns(
    report: &Report,
    width: u32,
    pick: impl Fn(&Outcome) -> Slowdown,
) -> Option<String> {
    let rows = report.modes.iter().rev().map(|outcome| (&outcome.mode, pick(outcome)));
    let rows: Vec<_> = rows
        .filter_map(|(mode, slowdown)| Some((mode, slowdown.effect?, slowdown.is_noise)))
        .collect();
    let span = padded(rows.iter().map(|(_, effect, _)| (effect.percent, effect.interval)));
    let top = rows.len().checked_sub(1)? as f64 + 0.6;
    svg((width, ROW * rows.len() as u32 + 64), |area| {
        let mut chart = ChartBuilder::on(area)
            .margin(8)
            .margin_right(24)
            .margin_left(130)
            .x_label_area_size(44)
            .build_cartesian_2d(span.clone(), -0.6..top)?;
        let percent = |percent: &f64| format!("{}%", (percent * 100.0).round() / 100.0 + 0.0);
        chart
            .configure_mesh()
            .disable_y_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID)
            .x_labels(6)
            .x_label_formatter(&percent)
            .label_style(FONT)
            .x_desc("against no monitor")
            .draw()?;
        let control = rows
            .iter()
            .find(|(mode, ..)| **mode == Mode::Control)
            .and_then(|(_, effect, _)| effect.interval);
        chart.draw_series(control.map(|[low, high]| {
            Rectangle::new([(low, -0.6), (high, top)], OTHERS.mix(0.12).filled())
        }))?;
        chart.draw_series([PathElement::new([(0.0, -0.6), (0.0, top)], BLACK)])?;
        for (row, (mode, effect, is_noise)) in rows.iter().enumerate() {
            let (height, colour) = (row as f64, colour(mode));
            chart.draw_series(effect.interval.map(|[low, high]| {
                PathElement::new([(low, height), (high, height)], colour.stroke_width(2))
            }))?;
            chart.draw_series(dot((effect.percent, height), colour, *is_noise))?;
            let (x, y) = chart.backend_coord(&(span.start, height));
            area.draw_text(&label(mode), &text(colour, HPos::Right), (x - 8, y))?;
        }
        Ok(())
    })
}

/// A point for each mode. The best corner is the lower left.
pub(super) fn against_delay(report: &Report, cost: Cost) -> Option<String> {
    let point = |outcome: &Outcome| {
        let (height, interval) = match cost {
            Cost::Slowdown => {
                outcome.average.effect.map(|effect| (effect.percent, effect.interval))?
            }
            Cost::Processor => (outcome.cpu_percent?, None),
        };
        let is_noise = cost == Cost::Slowdown && outcome.average.is_noise;
        Some((
            outcome.mode.clone(),
            (outcome.delay_seconds?.clamp(1e-9, 1e9).log10(), height),
            interval,
            is_noise,
        ))
    };
    let points: Vec<_> = report.monitored().filter_map(point).collect();
    let delays = points.iter().map(|(_, (delay, _), ..)| *delay);
    let decades =
        (delays.clone().reduce(f64::min)? - 0.2).floor()..(delays.reduce(f64::max)? + 0.6).ceil();
    let heights = padded(points.iter().map(|&(_, (_, height), interval, _)| (height, interval)));
    svg((540, 400), |area| {
        let mut chart = ChartBuilder::on(area)
            .margin(8)
            .margin_right(28)
            .x_label_area_size(44)
            .y_label_area_size(70)
            .build_cartesian_2d(decades.clone(), heights)?;
        let delay = |decade: &f64| {
            if decade.fract() == 0.0 {
                time(format!("1e{decade}").parse().unwrap_or(0.0))
            } else {
                String::new()
            }
        };
        let percent = |percent: &f64| format!("{}%", (percent * 100.0).round() / 100.0 + 0.0);
        let what = if cost == Cost::Slowdown {
            "the guest's average slowdown"
        } else {
            "the monitor's share of a processor"
        };
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID)
            .x_labels((decades.end - decades.start) as usize + 2)
            .y_labels(6)
            .x_label_formatter(&delay)
            .y_label_formatter(&percent)
            .label_style(FONT)
            .x_desc("mean delay until a new process is listed")
            .y_desc(what)
            .draw()?;
        let mut taken: Vec<(i32, i32)> = Vec::new();
        for (mode, at, interval, is_noise) in &points {
            let colour = colour(mode);
            chart.draw_series(interval.map(|[low, high]| {
                PathElement::new([(at.0, low), (at.0, high)], colour.mix(0.4))
            }))?;
            chart.draw_series(dot(*at, colour, *is_noise))?;
            let (x, y) = chart.backend_coord(at);
            let is_free = |place: &(i32, i32)| {
                taken
                    .iter()
                    .all(|other| (other.0 - place.0).abs() > 70 || (other.1 - place.1).abs() > 13)
            };
            let mut places =
                [-10, 11, 25, -24, 39, -38, 53, 67].into_iter().map(|shift| (x + 7, y + shift));
            let place = places.find(is_free).unwrap_or((x, y));
            if (place.1 - y).abs() > 11 {
                area.draw(&PathElement::new([(x, y), place], colour.mix(0.4)))?;
            }
            area.draw_text(&label(mode), &text(colour, HPos::Left), place)?;
            taken.push(place);
        }
        Ok(())
    })
}

fn svg(size: (u32, u32), draw: impl FnOnce(&Area<'_>) -> Drawn) -> Option<String> {
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    draw(&area).and_then(|()| area.present()).ok()?;
    drop(area);
    Some(svg)
}

/// It is hollow if it is within noise.
fn dot(
    at: (f64, f64),
    colour: RGBColor,
    is_noise: bool,
) -> impl Iterator<Item = Circle<(f64, f64), u32>> {
    [Circle::new(at, 5, colour.filled())]
        .into_iter()
        .chain(is_noise.then(|| Circle::new(at, 3, WHITE.filled())))
}

/// A span with zero and these points in it, with their intervals, and some room at each end.
fn padded(points: impl Iterator<Item = (f64, Option<[f64; 2]>)>) -> Range<f64> {
    let (mut low, mut high, mut farthest) = (0.0_f64, 0.1_f64, FARTHEST_PERCENT);
    for (point, interval) in points {
        let [from, to] = interval.unwrap_or([point; 2]);
        (low, high, farthest) = (low.min(from), high.max(to), farthest.max(3.0 * point));
    }
    // Raw results may have been edited, and an axis without end is never drawn.
    let (low, high) = (low.max(-100.0), high.min(farthest).min(1e12));
    let room = (high - low) / 12.0;
    low - room..high + room
}

fn colour(mode: &Mode) -> RGBColor {
    match mode {
        Mode::Watch(_) | Mode::Continuous => OURS,
        Mode::Reattach | Mode::Poll | Mode::Cache | Mode::Flush(_) => BASELINES,
        Mode::None | Mode::Control | Mode::Command { .. } => OTHERS,
    }
}

fn label(mode: &Mode) -> String {
    let name = super::page::shown(&mode.name());
    match name.char_indices().nth(LONGEST_LABEL) {
        Some((end, _)) => format!("{}…", &name[..end]),
        None => name,
    }
}

fn text(colour: RGBColor, side: HPos) -> TextStyle<'static> {
    FONT.into_font().color(&colour).pos(Pos::new(side, VPos::Center))
}

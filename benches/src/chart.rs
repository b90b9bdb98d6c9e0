//! Draws each row's ratio to its fastest peer.

use std::error::Error;
use std::path::Path;

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::measure::Comparison;

const ROW_HEIGHT: i32 = 26;
/// The x coordinate of a ratio of one, and the width of a factor of ten.
const PARITY_X: i32 = 480;
const DECADE_WIDTH: f64 = 110.0;

pub fn draw_chart(path: &Path, comparisons: &[Comparison]) -> Result<(), Box<dyn Error>> {
    let bottom = ROW_HEIGHT * (i32::try_from(comparisons.len())? + 2);
    let area = SVGBackend::new(path, (960, bottom.try_into()?)).into_drawing_area();
    area.fill(&WHITE)?;
    let text = |side| TextStyle::from(("sans-serif", 16)).pos(Pos::new(side, VPos::Center));
    let title = "Calls a second against the fastest peer of each row (logarithmic)";
    area.draw_text(title, &text(HPos::Center), (PARITY_X, ROW_HEIGHT / 2 + 4))?;
    for (comparison, y) in comparisons.iter().zip((2..).map(|line| line * ROW_HEIGHT - 6)) {
        let Some((_, peer)) = comparison.find_fastest_peer() else { continue };
        let ratio = comparison.get_own_figures().calls_per_second / peer.calls_per_second;
        let end = PARITY_X + (ratio.log10() * DECADE_WIDTH) as i32;
        let colour = if ratio < 1.0 { RGBColor(200, 90, 60) } else { RGBColor(50, 110, 180) };
        let label = comparison.row.get_title();
        area.draw_text(&label, &text(HPos::Right), (PARITY_X - 24, y))?;
        area.draw(&Rectangle::new([(PARITY_X, y - 9), (end, y + 9)], colour.filled()))?;
        area.draw_text(&format!("{ratio:.2}×"), &text(HPos::Left), (end.max(PARITY_X) + 6, y))?;
    }
    area.draw(&PathElement::new([(PARITY_X, ROW_HEIGHT + 6), (PARITY_X, bottom - 16)], BLACK))?;
    Ok(area.present()?)
}

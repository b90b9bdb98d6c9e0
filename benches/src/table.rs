//! Prints comparisons as Markdown.

use crate::contenders::Contender;
use crate::measure::{Comparison, Figures};

pub fn print_header(section: &str) {
    println!("\n### {section}\n");
    println!("| workload | calls/s | fastest peer | ratio | p99 ratio | of floor |");
    println!("|---|--:|---|--:|--:|--:|");
}

pub fn print_row(comparison: &Comparison, with_each_contender: bool) {
    let (own, peer) = (comparison.get_own_figures(), comparison.find_fastest_peer());
    let get_ratio = |other: &Figures| own.calls_per_second / other.calls_per_second;
    let floor = comparison.figures.iter().find(|(contender, _)| *contender == Contender::Floor);
    let cells = [
        Some(comparison.row.get_title()),
        Some(format!("{:.0}", own.calls_per_second)),
        peer.map(|(contender, _)| contender.get_name().to_owned()),
        peer.map(|(_, figures)| format!("**{:.2}×**", get_ratio(figures))),
        peer.map(|(_, figures)| format!("{:.2}", own.p99_seconds / figures.p99_seconds)),
        floor.map(|(_, figures)| format!("{:.0}%", get_ratio(figures) * 100.0)),
    ];
    println!("| {} |", cells.map(|cell| cell.unwrap_or("–".to_owned())).join(" | "));
    for (contender, figures) in comparison.figures.iter().filter(|_| with_each_contender) {
        let (name, p99_ms) = (contender.get_name(), figures.p99_seconds * 1e3);
        eprintln!("{name:>24} {:>9.0}/s  p99 {p99_ms:.3} ms", figures.calls_per_second);
    }
}

pub fn print_overlaps(comparisons: &[Comparison]) {
    for Comparison { row, figures } in comparisons {
        for (contender, figures) in figures.iter().filter(|(_, figures)| figures.has_overlap) {
            let (name, title, rate) =
                (contender.get_name(), row.get_title(), figures.calls_per_second);
            println!(
                "\nOmitted because its bodies overlapped: {name} in \"{title}\" ({rate:.0} calls/s)."
            );
        }
    }
}

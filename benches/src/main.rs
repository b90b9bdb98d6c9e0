//! The command behind `scripts/bench`.

mod build_cost;
mod chart;
mod command;
mod contenders;
mod layer;
mod measure;
mod queues;
mod rows;
mod scale;
mod servers;
mod table;

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;

use crate::contenders::Contender;

/// Times redislock and its peers alternately, on servers of its own, and prints Markdown tables.
#[derive(Parser)]
struct Arguments {
    /// Runs only the rows and sections whose title contains one of these
    filters: Vec<String>,
    /// Trials of each contender in each row; the median counts
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// The duration of a trial, in milliseconds
    #[arg(long, default_value_t = 700)]
    trial: u64,
    /// Draws the first table into this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
    /// Also prints each contender's figures
    #[arg(long)]
    all: bool,
    /// Leaves the peers out, for profiling
    #[arg(long)]
    alone: bool,
    /// Measures one case of scale, in a process of its own so that its memory can be read
    #[arg(long, hide = true, num_args = 2)]
    scale_case: Option<Vec<String>>,
}

fn main() {
    let Arguments { filters, rounds, trial, chart, all, alone, scale_case } = Arguments::parse();
    if let Some([case, count]) = scale_case.as_deref() {
        return scale::run_case(case, count.parse().unwrap());
    }
    let is_selected =
        |title: &str| filters.is_empty() || filters.iter().any(|it| title.contains(it));
    let mut chart = chart;
    for (section, mut rows) in rows::list_sections() {
        rows.retain(|row| is_selected(&format!("{section}: {};", row.get_title())));
        if rows.is_empty() {
            continue;
        }
        table::print_header(section);
        let mut results = Vec::new();
        for row in rows {
            let contenders =
                if alone { vec![Contender::Redislock] } else { Contender::list_for_row(&row) };
            let result =
                measure::compare_contenders(row, contenders, rounds, Duration::from_millis(trial));
            table::print_row(&result, all);
            results.push(result);
        }
        table::print_overlaps(&results);
        chart.take().inspect(|path| chart::draw_chart(path, &results).unwrap());
    }
    let others: [(&str, fn()); 5] = [
        ("Long queues", queues::print_table),
        ("Web layer", layer::print_table),
        ("Command", command::print_table),
        ("Scale", scale::print_table),
        ("Build cost", build_cost::print_table),
    ];
    for (section, run) in others.into_iter().filter(|(section, _)| is_selected(section)) {
        println!("\n### {section}\n");
        run();
    }
}

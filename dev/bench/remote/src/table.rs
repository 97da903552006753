//! Prints the rows as a Markdown table, each as soon as it is known, and the notes below it.

use anyhow::Result;

use crate::measure::Runs;

pub(crate) struct Table {
    notes: Vec<String>,
}

impl Table {
    pub(crate) fn begin() -> Self {
        println!(
            "| Row | First, s | Median, s | Range, s | GB/s | Opening, s | CPU, s | Server's CPU, s \
             | Requests | At once |"
        );
        println!("|---|---|---|---|---|---|---|---|---|---|");
        Self { notes: Vec::new() }
    }

    /// The columns after the range are those of the median run.
    pub(crate) fn row(&mut self, name: &str, runs: &Result<Runs>) {
        let runs = match runs {
            Ok(runs) => runs,
            Err(error) => return println!("| {name} | {error:#} |"),
        };
        let median = runs.median();
        let fastest = runs.later.first().unwrap_or(median);
        let slowest = runs.later.last().unwrap_or(median);
        let cells = [
            name.to_owned(),
            format!("{:.3}", runs.first.timing.seconds),
            format!("{:.3}", median.timing.seconds),
            format!("{:.3} to {:.3}", fastest.timing.seconds, slowest.timing.seconds),
            format!("{:.2}", median.checked.bytes as f64 / median.timing.seconds / 1e9),
            median.checked.opening_seconds.map(|time| format!("{time:.3}")).unwrap_or_default(),
            format!("{:.2}", median.timing.cpu_seconds),
            format!("{:.2}", median.traffic.cpu_seconds),
            median.traffic.requests.to_string(),
            median.traffic.most_at_once.to_string(),
        ];
        println!("| {} |", cells.join(" | "));
        self.note(format!("Device: {}.", runs.device));
    }

    pub(crate) fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    pub(crate) fn end(self) {
        println!();
        for note in self.notes {
            println!("- {note}");
        }
    }
}

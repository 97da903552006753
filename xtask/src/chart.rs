//! Draws the README's chart: rate against CPU count, from the `cpus` and `packed` groups of one or more hosts.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// The edges of the plot. The key is to its right.
const LEFT: f64 = 52.0;
const RIGHT: f64 = 560.0;
const TOP: f64 = 80.0;
const BOTTOM: f64 = 372.0;

/// How far the first and last counts are from the plot's edges.
const INSET: f64 = 24.0;

/// How far apart the series are drawn at one count, so that their ranges do not hide each other.
const SHIFT: f64 = 4.0;

const INK: &str = "#1f2328";
/// For the link and our three lines, and then for the peers.
const COLOURS: [&str; 4] = [INK, "#a0106e", "#c4331f", "#e08a00"];
const PEER_COLOURS: [&str; 5] = ["#0969da", "#1a7f37", "#8250df", "#57606a", "#1b7c83"];

/// What a line shows, in the order of the key.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Link,
    Packed,
    File,
    Model,
    Peer(String),
}

/// The hosts' rates at one CPU count.
#[derive(Debug, PartialEq)]
struct Point {
    cpus: u64,
    least: f64,
    median: f64,
    most: f64,
}

#[derive(Default)]
struct Figures {
    devices: BTreeSet<String>,
    /// At each CPU count, each host's rate in GB/s, from the least to the most.
    rates: BTreeMap<Subject, BTreeMap<u64, Vec<f64>>>,
}

impl Figures {
    fn add(&mut self, subject: Subject, row: &Value, rate: &Value) -> Result<()> {
        let cpus = row["cpus"].as_u64().context("a CPU count is missing")?;
        let rates = self.rates.entry(subject).or_default().entry(cpus).or_default();
        rates.push(rate.as_f64().context("a rate is missing")?);
        rates.sort_by(f64::total_cmp);
        Ok(())
    }

    fn add_host(&mut self, results: &Value) -> Result<()> {
        let rows = results["rows"].as_array().context("it is not from `hipfile bench`")?;
        let with_id = |id: &'static str| rows.iter().filter(move |row| row["id"] == id);
        ensure!(with_id("cpus_file").count() > 0, "it lacks the `cpus` group");
        let text = |key: &str| results[key].as_str().unwrap_or_default();
        self.devices.insert(format!("{} ({})", text("device"), text("runtime")));
        // These rows have the link too, and each peer at its best tuning.
        for row in with_id("cpus_file") {
            self.add(Subject::File, row, &row["hipfile"])?;
            self.add(Subject::Link, row, &row["limits"][0]["value"])?;
            for peer in row["peers"].as_array().into_iter().flatten() {
                let library = peer["library"].as_str().context("a peer has no name")?;
                self.add(Subject::Peer(library.into()), row, &peer["value"])?;
            }
        }
        for row in with_id("packed_cached") {
            self.add(Subject::Packed, row, &row["hipfile"])?;
        }
        with_id("cpus_model").try_for_each(|row| self.add(Subject::Model, row, &row["hipfile"]))
    }

    fn lines(&self) -> Vec<Line<'_>> {
        let point = |(cpus, rates): (&u64, &Vec<f64>)| Point {
            cpus: *cpus,
            least: rates[0],
            median: rates[(rates.len() - 1) / 2].midpoint(rates[rates.len() / 2]),
            most: rates[rates.len() - 1],
        };
        let colours = COLOURS.into_iter().chain(PEER_COLOURS.into_iter().cycle());
        let mut lines = Vec::new();
        for ((subject, rates), colour) in self.rates.iter().zip(colours) {
            lines.push(Line { subject, points: rates.iter().map(point).collect(), colour });
        }
        lines
    }
}

/// Where figures go. CPU counts are on a logarithmic scale.
struct Axes {
    counts: BTreeSet<u64>,
    /// The rates between grid lines, and at the top.
    step: u32,
    top: u32,
}

impl Axes {
    fn around(lines: &[Line<'_>]) -> Self {
        let points = || lines.iter().flat_map(|line| &line.points);
        let most = points().map(|point| point.most).fold(1.0, f64::max).ceil() as u32;
        let step = [1, 2, 5, 10, 20, 50].into_iter().find(|step| most <= 7 * step).unwrap_or(100);
        let counts = points().map(|point| point.cpus).collect();
        Self { counts, step, top: most.next_multiple_of(step) }
    }

    fn x(&self, cpus: u64) -> f64 {
        let log = |count: Option<&u64>| (*count.unwrap_or(&cpus) as f64).log2();
        let first = log(self.counts.first());
        let span = log(self.counts.last()) - first;
        let share = if span > 0.0 { (log(Some(&cpus)) - first) / span } else { 0.5 };
        LEFT + INSET + share * (RIGHT - LEFT - 2.0 * INSET)
    }

    fn y(&self, rate: f64) -> f64 {
        BOTTOM - (BOTTOM - TOP) * rate / f64::from(self.top)
    }

    fn draw(&self, svg: &mut String) -> Result<()> {
        for rate in (0..=self.top).step_by(self.step as usize) {
            let y = self.y(rate.into());
            writeln!(svg, r##"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="#d8dee4"/>"##)?;
            label(svg, LEFT - 8.0, y + 4.0, "end", &rate.to_string())?;
        }
        for cpus in &self.counts {
            label(svg, self.x(*cpus), BOTTOM + 18.0, "middle", &cpus.to_string())?;
        }
        label(svg, LEFT.midpoint(RIGHT), BOTTOM + 38.0, "middle", "CPUs")?;
        label(svg, LEFT - 8.0, TOP - 12.0, "end", "GB/s")
    }
}

/// The link is a dashed line in a band for its range. The others have bars for theirs.
struct Line<'a> {
    subject: &'a Subject,
    points: Vec<Point>,
    colour: &'a str,
}

impl Line<'_> {
    /// The attributes of its stroke.
    fn pen(&self) -> String {
        let style = match self.subject {
            Subject::Link => r#"stroke-dasharray="5 4""#,
            Subject::Packed | Subject::File | Subject::Model => r#"stroke-width="3""#,
            Subject::Peer(_) => r#"stroke-width="1.3""#,
        };
        format!(r#"fill="none" stroke="{}" {style}"#, self.colour)
    }

    fn draw(&self, svg: &mut String, axes: &Axes, shift: f64) -> Result<()> {
        let colour = self.colour;
        let place = |cpus, rate| format!("{:.1},{:.1} ", axes.x(cpus) + shift, axes.y(rate));
        let points = || self.points.iter();
        let medians: String = points().map(|point| place(point.cpus, point.median)).collect();
        writeln!(svg, r#"<polyline points="{medians}" {}/>"#, self.pen())?;
        if *self.subject == Subject::Link {
            let upper = points().map(|point| place(point.cpus, point.most));
            let lower = points().rev().map(|point| place(point.cpus, point.least));
            let band: String = upper.chain(lower).collect();
            writeln!(svg, r#"<polygon points="{band}" fill="{colour}" fill-opacity="0.08"/>"#)?;
            return Ok(());
        }
        for &Point { cpus, least, median, most } in points() {
            let x = axes.x(cpus) + shift;
            let [low, middle, high] = [least, median, most].map(|rate| axes.y(rate));
            let bar = format!("M{x:.1} {low:.1}h-2h4h-2V{high:.1}h-2h4");
            writeln!(svg, r#"<path d="{bar}" fill="none" stroke="{colour}"/>"#)?;
            writeln!(svg, r#"<circle cx="{x:.1}" cy="{middle:.1}" r="3" fill="{colour}"/>"#)?;
        }
        Ok(())
    }

    fn draw_key(&self, svg: &mut String, y: f64) -> Result<()> {
        writeln!(svg, r#"<path d="M{} {y}h26" {}/>"#, RIGHT + 18.0, self.pen())?;
        let name = match self.subject {
            Subject::Link => "The link",
            Subject::Packed => "hipfile, packed",
            Subject::File => "hipfile, a file",
            Subject::Model => "hipfile, a model",
            Subject::Peer(library) => library,
        };
        label(svg, RIGHT + 52.0, y + 4.0, "start", name)
    }
}

fn label(svg: &mut String, x: f64, y: f64, anchor: &str, text: &str) -> Result<()> {
    let text = text.replace('&', "&amp;").replace('<', "&lt;");
    Ok(writeln!(svg, r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{text}</text>"#)?)
}

/// Each of `hosts` is the results of one run of the benchmark.
pub(crate) fn draw(hosts: &[Value]) -> Result<String> {
    let mut figures = Figures::default();
    for (number, results) in (1..).zip(hosts) {
        figures.add_host(results).with_context(|| format!("cannot draw results file {number}"))?;
    }
    let lines = figures.lines();
    let axes = Axes::around(&lines);

    let mut body = String::new();
    let mut source = Vec::from_iter(figures.devices.iter().cloned()).join(", ");
    if hosts.len() > 1 {
        write!(source, ": median and range of {} hosts", hosts.len())?;
    }
    label(&mut body, 12.0, 40.0, "start", &source)?;
    axes.draw(&mut body)?;
    // Ours are drawn last, so that nothing hides them.
    for (place, line) in lines.iter().enumerate().rev() {
        let is_shifted = hosts.len() > 1 && *line.subject != Subject::Link;
        let shift = SHIFT * (place as f64 - lines.len() as f64 / 2.0);
        line.draw(&mut body, &axes, if is_shifted { shift } else { 0.0 })?;
        line.draw_key(&mut body, TOP + 10.0 + 22.0 * place as f64)?;
    }
    Ok(format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="730" height="422" font-family="sans-serif" font-size="13" fill="{INK}">
<rect width="100%" height="100%" fill="#fff"/>
<text x="12" y="22" font-weight="bold">From the page cache to the GPU: hipfile's defaults, and each peer at its best tuning</text>
{body}</svg>
"##
    ))
}

#[test]
fn hosts_give_a_median_and_a_range() {
    let host = |rate: f64| {
        serde_json::json!({"rows": [{
            "id": "cpus_file", "cpus": 2, "hipfile": rate,
            "limits": [{"value": 50.0}], "peers": [{"library": "Other", "value": rate / 2.0}],
        }]})
    };
    let hosts = [host(40.0), host(20.0), host(28.0)];
    let mut figures = Figures::default();
    hosts.iter().try_for_each(|results| figures.add_host(results)).unwrap();
    let ours = Point { cpus: 2, least: 20.0, median: 28.0, most: 40.0 };
    assert_eq!(figures.lines()[1].points, [ours]);
    assert_eq!(figures.rates[&Subject::Peer("Other".into())][&2], [10.0, 14.0, 20.0]);
    assert!(draw(&hosts).unwrap().contains("range of 3 hosts"));
    assert!(draw(&[serde_json::json!({"rows": []})]).is_err());
}

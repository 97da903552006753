//! Draws the README's chart from the benchmark's results.

use std::fmt::Write;

use anyhow::{Context, Result};
use serde_json::Value;

/// The rows to draw. All are in GB/s.
const PANELS: [(&str, &str); 5] = [
    ("cached", "Cached file to GPU"),
    ("first", "The same, as a process's first call"),
    ("ordered", "The same, in order on a stream"),
    ("model_first", "A process's first load of a cached model"),
    ("blocks", "Shuffled blocks of 144 KiB"),
];

/// Where bars start, and the length of the longest.
const LEFT: f64 = 250.0;
const LONGEST: f64 = 420.0;

/// hipfile's bar, and then the best setting of each peer.
fn bars(row: &Value) -> Vec<(&str, f64)> {
    let peers = row["peers"].as_array().into_iter().flatten();
    let mut bars: Vec<_> =
        peers.filter_map(|peer| peer["with"].as_str().zip(peer["value"].as_f64())).collect();
    bars.sort_by(|a, b| b.1.total_cmp(&a.1));
    let mut seen = vec!["libhipfile"];
    bars.retain(|(name, _)| {
        let library = name.split(' ').next().unwrap_or_default();
        !seen.contains(&library) && {
            seen.push(library);
            true
        }
    });
    bars.insert(0, ("hipfile", row["hipfile"].as_f64().unwrap_or(0.0)));
    bars
}

pub(crate) fn draw(results: &Value) -> Result<String> {
    let rows =
        results["rows"].as_array().context("these are not results of `hipfile bench --json`")?;
    let row = |id: &str| {
        rows.iter()
            .find(|row| row["id"] == id)
            .with_context(|| format!("the results have no row {id:?}"))
    };
    let link =
        row("cached")?["limits"][0]["value"].as_f64().context("the results have no link rate")?;
    let (mut body, mut y) = (String::new(), 30);
    for (id, title) in PANELS {
        y += 26;
        writeln!(body, r#"<text x="12" y="{y}" font-weight="bold">{title}</text>"#)?;
        for (name, value) in bars(row(id)?) {
            y += 19;
            let (width, colour) =
                (LONGEST * value / link, if name == "hipfile" { "#c4331f" } else { "#8b949e" });
            writeln!(body, r#"<text x="{}" y="{y}" text-anchor="end">{name}</text>"#, LEFT - 8.0)?;
            writeln!(
                body,
                r#"<rect x="{LEFT}" y="{}" width="{width:.1}" height="14" fill="{colour}"/>"#,
                y - 11
            )?;
            writeln!(
                body,
                r#"<text x="{:.1}" y="{y}">{value:.1}</text>"#,
                LEFT + 5.0 + if value > 0.9 * link { width.max(LONGEST) } else { width }
            )?;
        }
    }
    let (end, height) = (LEFT + LONGEST, y + 16);
    let (device, runtime) = (
        results["device"].as_str().unwrap_or_default(),
        results["runtime"].as_str().unwrap_or_default(),
    );
    Ok(format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="730" height="{height}" font-family="sans-serif" font-size="13" fill="#1f2328">
<rect width="100%" height="100%" fill="#fff"/>
<text x="12" y="22">GB/s on {device} ({runtime} runtime), each peer at its best setting</text>
<text x="{end}" y="22" text-anchor="middle">link: {link:.1}</text>
<path d="M{end} 28V{y}" stroke="#1f2328" stroke-dasharray="3"/>
{body}</svg>
"##
    ))
}

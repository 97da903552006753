//! Figures as people read them.

/// Units of one kind, each a thousand times the one before.
const LADDERS: [&[&str]; 3] =
    [&["ns", "us", "ms", "s"], &["kB/s", "MB/s", "GB/s", "TB/s"], &["/s", "k/s", "M/s"]];

/// The number with about three digits, in the unit of `unit`'s kind that keeps it from 1 to 999.
pub(super) fn scaled(mut value: f64, mut unit: &'static str) -> (String, &'static str) {
    let place =
        |ladder: &'static [&str]| Some((ladder, ladder.iter().position(|step| *step == unit)?));
    if let Some((ladder, mut step)) = LADDERS.into_iter().find_map(place) {
        while value >= 999.5 && step + 1 < ladder.len() {
            value /= 1e3;
            step += 1;
        }
        while value > 0.0 && value < 0.9995 && step > 0 {
            value *= 1e3;
            step -= 1;
        }
        unit = ladder[step];
    }
    let decimals = match value {
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    (format!("{value:.decimals$}"), unit)
}

#[test]
fn figures_get_the_unit_that_suits_them() {
    for (value, unit, text) in [
        (194_753.09, "us", "195 ms"),
        (0.43, "ms", "430 us"),
        (999.7, "ns", "1.00 us"),
        (0.0312, "GB/s", "31.2 MB/s"),
        (50.94, "GB/s", "50.9 GB/s"),
        (3100.0, "k/s", "3.10 M/s"),
        (5e6, "ms", "5000 s"),
        (0.0, "ms", "0.00 ms"),
        (0.1, "%", "0.10 %"),
    ] {
        let (number, unit) = scaled(value, unit);
        assert_eq!(format!("{number} {unit}"), text);
    }
}

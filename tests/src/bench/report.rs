//! Figures and ratios with their spread, as a Markdown table and as JSON.

use std::path::Path;

use serde_json::{Value, json};

#[derive(Clone, Copy)]
pub enum Target {
    None,
    AtLeast(f64),
    AtMost(f64),
}

pub struct Report {
    pub rounds: usize,
    cores: usize,
    rows: Vec<Value>,
}

impl Report {
    pub fn begin(rounds: usize) -> Self {
        let cores = std::thread::available_parallelism().unwrap().get();
        println!(
            "Medians of interleaved rounds, on {cores} cores. In brackets, the lowest and highest round.\n"
        );
        println!("| Measure | Figure | Against | Ratio | Target |\n|---|---|---|---|---|");
        Self {
            rounds,
            cores,
            rows: Vec::new(),
        }
    }

    /// Measures each side in every round, and returns each side's results. Each goes first as often as the others.
    pub fn in_turns<S, T>(&self, sides: &[S], mut measure: impl FnMut(&S) -> T) -> Vec<Vec<T>> {
        let mut results: Vec<Vec<T>> = sides.iter().map(|_| Vec::new()).collect();
        for side in (0..self.rounds)
            .flat_map(|round| (0..sides.len()).map(move |turn| (round + turn) % sides.len()))
        {
            results[side].push(measure(&sides[side]));
        }
        results
    }

    pub fn figure(&mut self, measure: &str, unit: &str, values: &[f64], target: Target) {
        let figure = Spread::of(values);
        println!(
            "| {measure} | {} {unit}{} | | | {} |",
            round(figure.median),
            figure.range(),
            target.judge(figure.median)
        );
        self.add(
            json!({"measure": measure, "unit": unit, "figure": figure.json()}),
            target,
            figure.median,
        );
    }

    /// The target is for the median of each round's ratio.
    pub fn ratio(
        &mut self,
        measure: &str,
        unit: &str,
        ours: &[f64],
        (other, theirs): (&str, &[f64]),
        target: Target,
    ) {
        let ratios: Vec<f64> = ours
            .iter()
            .zip(theirs)
            .map(|(ours, theirs)| ours / theirs)
            .collect();
        let [ours, theirs, ratio] = [ours, theirs, &ratios].map(Spread::of);
        let [a, b, times] = [&ours, &theirs, &ratio].map(|it| round(it.median));
        println!(
            "| {measure} | {a} {unit} | {other}, {b} | {times}{} | {} |",
            ratio.range(),
            target.judge(ratio.median)
        );
        let against = json!({"name": other, "figure": theirs.json()});
        let row = json!({"measure": measure, "unit": unit, "figure": ours.json(), "against": against, "ratio": ratio.json()});
        self.add(row, target, ratio.median);
    }

    pub fn save(self, file: &Path) {
        std::fs::write(
            file,
            format!("{:#}\n", json!({"cores": self.cores, "rows": self.rows})),
        )
        .unwrap();
        println!("\nAs JSON: {}", file.display());
    }

    fn add(&mut self, mut row: Value, target: Target, value: f64) {
        row["target"] = match target {
            Target::None => Value::Null,
            Target::AtLeast(limit) => json!({"at_least": limit, "met": value >= limit}),
            Target::AtMost(limit) => json!({"at_most": limit, "met": value <= limit}),
        };
        self.rows.push(row);
    }
}

impl Target {
    fn judge(self, value: f64) -> String {
        let missed = |is_met: bool| if is_met { "" } else { ", **missed**" };
        match self {
            Self::None => String::new(),
            Self::AtLeast(limit) => format!("≥ {limit}{}", missed(value >= limit)),
            Self::AtMost(limit) => format!("≤ {limit}{}", missed(value <= limit)),
        }
    }
}

struct Spread {
    low: f64,
    median: f64,
    high: f64,
    rounds: usize,
}

impl Spread {
    fn of(values: &[f64]) -> Self {
        let (mut values, rounds) = (values.to_vec(), values.len());
        values.sort_by(f64::total_cmp);
        let median = values[(rounds - 1) / 2].midpoint(values[rounds / 2]);
        Self {
            low: values[0],
            median,
            high: values[rounds - 1],
            rounds,
        }
    }

    fn range(&self) -> String {
        if self.rounds == 1 {
            String::new()
        } else {
            format!(" ({} to {})", round(self.low), round(self.high))
        }
    }

    fn json(&self) -> Value {
        json!({"low": self.low, "median": self.median, "high": self.high, "rounds": self.rounds})
    }
}

pub fn median(values: &[f64]) -> f64 {
    Spread::of(values).median
}

fn round(value: f64) -> String {
    format!(
        "{value:.0$}",
        usize::from(value < 100.0) + usize::from(value < 10.0)
    )
}

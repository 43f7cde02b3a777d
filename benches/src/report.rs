//! Figures with their spread, as Markdown tables and as a plot.

use std::fmt::Write;

/// One value for each round.
#[derive(Clone, Default)]
pub struct Sample(pub Vec<f64>);

impl Sample {
    pub fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let place = share * sorted.len().saturating_sub(1) as f64;
        let at = |place: f64| sorted.get(place as usize).copied().unwrap_or(f64::NAN);
        at(place.floor()).midpoint(at(place.ceil()))
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// Round by round, since a shared machine's speed drifts.
    pub fn over(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(one, other)| one / other).collect())
    }

    /// The median, and the least and the most.
    pub fn with_spread(&self, unit: &str) -> String {
        let [least, median, most] = [0.0, 0.5, 1.0].map(|share| figure(self.quantile(share)));
        format!("{median}{unit} ({least}–{most})")
    }
}

/// To three digits.
pub fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&bound| value < bound).count();
    format!("{value:.decimals$}")
}

pub fn print_head(title: &str, columns: &[&str]) {
    println!("\n### {title}\n\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

pub fn print_row(cells: &[String]) {
    println!("| {} |", cells.join(" | "));
}

/// A cost of inferry's beside SMG's.
pub struct Comparison {
    pub load: &'static str,
    pub unit: &'static str,
    pub ours: Sample,
    pub theirs: Sample,
    /// For SMG's cost over ours.
    pub target: Option<f64>,
}

impl Comparison {
    pub const COLUMNS: [&str; 5] = ["Load", "inferry", "SMG", "SMG ÷ inferry", "Target"];

    pub fn print(&self) {
        let ratio = self.theirs.over(&self.ours);
        let cost = |sample: &Sample| format!("{} {}", figure(sample.median()), self.unit);
        let target = self.target.map_or(String::new(), |target| {
            format!("{target}×, {}", if ratio.median() >= target { "met" } else { "**missed**" })
        });
        let load = self.load.to_owned();
        print_row(&[load, cost(&self.ours), cost(&self.theirs), ratio.with_spread("×"), target]);
    }
}

/// An SVG with a bar for each cost as a share of SMG's, and a whisker for its spread.
pub fn plot(comparisons: &[Comparison]) -> Result<String, std::fmt::Error> {
    let rows = Vec::from_iter(comparisons.iter().filter(|row| row.target.is_some()));
    let (height, x) = (70 + 30 * rows.len(), |share: f64| (330.0 + 400.0 * share.min(1.1)).round());
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 830 {height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="#fff"/>
<text x="330" y="22" font-weight="bold">inferry's cost as a share of SMG's (grey)</text>
<text x="330" y="{}" fill="#555">Black: least and most of the rounds</text>
"##,
        height - 12
    );
    for (row, y) in rows.into_iter().zip((50..).step_by(30)) {
        let share = row.ours.over(&row.theirs);
        let [least, median, most] = [0.0, 0.5, 1.0].map(|at| x(share.quantile(at)));
        let (load, percent) = (row.load, share.median() * 100.0);
        writeln!(
            svg,
            r##"<text x="320" y="{y}" dy="4" text-anchor="end">{load}</text>
<path d="M330 {y}H730" stroke="#ddd" stroke-width="18"/><path d="M330 {y}H{median}" stroke="#5b9bd5" stroke-width="18"/>
<path d="M{least} {y}H{most}" stroke="#000" stroke-width="2"/>
<text x="815" y="{y}" dy="4" text-anchor="end">{percent:.0}%</text>"##
        )?;
    }
    Ok(svg + "</svg>\n")
}

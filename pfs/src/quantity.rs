//! Amounts of memory and disk, as Kubernetes writes them and as people do.

use std::str::FromStr;

#[derive(Debug, PartialEq)]
pub struct Quantity {
    pub bytes: u64,
    /// In the form that Kubernetes takes.
    pub text: String,
}

impl FromStr for Quantity {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected a size such as `512Mi` or `2G`";
        let digits = text.trim_end_matches(char::is_alphabetic);
        let (number, unit) = (digits.trim(), &text[digits.len()..]);
        if unit == "m" {
            return Err("to Kubernetes `m` is a thousandth of a byte; write `M` or `Mi`");
        }
        let unit = unit.to_lowercase();
        let unit = unit.strip_suffix('b').unwrap_or(&unit);
        let (prefix, base, mark) =
            unit.strip_suffix('i').map_or((unit, 1000f64, ""), |prefix| (prefix, 1024.0, "i"));
        let power = ["", "k", "m", "g", "t", "p"]
            .iter()
            .position(|known| *known == prefix)
            .filter(|_| unit != "i")
            .ok_or(EXPECTED)?;
        let number: f64 = number.parse().map_err(|_| EXPECTED)?;
        let bytes = number * base.powi(power as i32);
        if !(0.0..i64::MAX as f64).contains(&bytes) {
            return Err(EXPECTED);
        }
        let prefix = if unit == "k" { prefix.into() } else { prefix.to_uppercase() };
        Ok(Self { bytes: bytes.ceil() as u64, text: format!("{number}{prefix}{mark}") })
    }
}

//! Numbers of bytes, as curl and Kubernetes write them. All units are powers of 1,024.

use std::num::NonZero;

const EXPECTED: &str = "give a number of bytes, with K, M, G or T if you like, such as 20M";

pub fn size(text: &str) -> Result<u64, &'static str> {
    let text = text.trim().to_ascii_uppercase();
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(digits);
    let unit: u64 = match unit.trim_start().trim_end_matches('B') {
        "" => 1,
        "K" | "KI" => 1 << 10,
        "M" | "MI" => 1 << 20,
        "G" | "GI" => 1 << 30,
        "T" | "TI" => 1 << 40,
        _ => return Err(EXPECTED),
    };
    let number: f64 = number.parse().map_err(|_| EXPECTED)?;
    Ok((number * unit as f64) as u64)
}

/// Bytes in a second.
pub fn rate(text: &str) -> Result<NonZero<u64>, &'static str> {
    let text = text.trim().to_ascii_uppercase();
    NonZero::new(size(text.trim_end_matches("/S"))?).ok_or("give a number of bytes above zero")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_read_as_people_write_it() {
        for text in ["20M", "20m", "20Mi", "20MiB", "20 MB/s", "20480k", "20971520"] {
            assert_eq!(rate(text).map(NonZero::get), Ok(20 << 20), "{text}");
        }
        assert_eq!(rate("1.5G").map(NonZero::get), Ok(3 << 29));
        for text in ["", "0", "0.1", "M", "-1", "20Mbit", "1e3", "1.2.3"] {
            assert!(rate(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_size_may_be_zero_and_is_no_rate() {
        assert_eq!([size("0"), size("2Ti"), size("1/s")], [Ok(0), Ok(2 << 40), Err(EXPECTED)]);
    }
}

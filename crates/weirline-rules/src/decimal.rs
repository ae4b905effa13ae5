//! Decimal numbers of any size, read from their spelling without rounding.

use std::cmp::Ordering;
use std::fmt;

use smallvec::SmallVec;

/// Larger exponents are refused, so that writing a number out stays cheap.
const LARGEST_EXPONENT: i64 = 200_000;

/// An exact decimal number. `1e2`, `100` and `100.00` are equal.
#[derive(Clone, Debug)]
pub struct Decimal {
    negative: bool,
    /// From the most significant, with no zero at either end. Zero has none.
    digits: SmallVec<u8, 24>,
    /// The power of ten of the last digit.
    exponent: i64,
    written_scale: i64,
}

impl Decimal {
    /// Reads an optional sign, digits with an optional point, and an optional exponent.
    #[inline]
    pub fn parse(text: &str) -> Option<Self> {
        let (negative, text) = match text.as_bytes() {
            [b'-', rest @ ..] => (true, rest),
            [b'+', rest @ ..] | rest => (false, rest),
        };
        let (mut digits, mut fraction, mut any, mut power) =
            (SmallVec::<u8, 24>::new(), None::<i64>, false, 0);
        for (at, &byte) in text.iter().enumerate() {
            match byte {
                b'0'..=b'9' => {
                    if byte != b'0' || !digits.is_empty() {
                        digits.push(byte - b'0');
                    }
                    (any, fraction) = (true, fraction.map(|places| places + 1));
                }
                b'.' if fraction.is_none() => fraction = Some(0),
                b'e' | b'E' => {
                    power = str::from_utf8(&text[at + 1..]).ok()?.parse::<i32>().ok()?.into();
                    break;
                }
                _ => return None,
            }
        }
        if !any || i64::abs(power) > LARGEST_EXPONENT {
            return None;
        }
        let mut exponent = power - fraction.unwrap_or(0);
        let written_scale = (-exponent).max(0);
        while digits.last() == Some(&0) {
            digits.pop();
            exponent += 1;
        }
        let is_zero = digits.is_empty();
        Some(Self {
            negative: negative && !is_zero,
            digits,
            exponent: if is_zero { 0 } else { exponent },
            written_scale,
        })
    }

    /// Whether it is below zero.
    pub fn is_negative(&self) -> bool {
        self.negative
    }

    /// Its digits from the most significant, with no zero at either end.
    pub fn digits(&self) -> &[u8] {
        &self.digits
    }

    /// The decimal places that it needs: 1 for `0.10`, and -2 for `100`.
    pub fn scale(&self) -> i64 {
        -self.exponent
    }

    /// The decimal places that it was written with: 2 for `0.10`.
    pub fn written_scale(&self) -> i64 {
        self.written_scale
    }

    /// The digits before the point: 3 for `100`, and -1 for `0.05`.
    pub fn magnitude(&self) -> i64 {
        self.digits.len() as i64 + self.exponent
    }

    /// It times ten to the `power`, if that is a whole number that fits.
    pub fn scaled(&self, power: u32) -> Option<i128> {
        let zeros = u32::try_from(self.exponent + i64::from(power)).ok()?;
        let append = |number: i128, &digit: &u8| number.checked_mul(10)?.checked_add(digit.into());
        let number =
            self.digits.iter().try_fold(0, append)?.checked_mul(10i128.checked_pow(zeros)?)?;
        Some(if self.negative { -number } else { number })
    }

    /// The float that prints as this number, if there is one: `0.1`, but not 2<sup>53</sup> + 1.
    pub fn to_float<F: std::str::FromStr + fmt::LowerExp>(&self) -> Option<F> {
        let places = self.digits.len().saturating_sub(1);
        let float: F = (places < 1000 && self.magnitude().abs() < 400)
            .then(|| self.to_string().parse().ok())??;
        let prints_as_it = |text: String| Self::parse(&text).as_ref() == Some(self);
        (prints_as_it(format!("{float:e}")) || prints_as_it(format!("{float:.places$e}")))
            .then_some(float)
    }

    /// It with no exponent, and with `scale` decimal places or as many more as it needs.
    pub fn with_scale(&self, scale: i64) -> String {
        let mut text = String::from(if self.negative { "-" } else { "" });
        for power in (-scale.max(self.scale()).max(0)..self.magnitude().max(1)).rev() {
            if power == -1 {
                text.push('.');
            }
            let digit = usize::try_from(self.magnitude() - 1 - power)
                .ok()
                .and_then(|at| self.digits.get(at));
            text.push(char::from(b'0' + digit.unwrap_or(&0)));
        }
        text
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.with_scale(self.written_scale))
    }
}

impl Ord for Decimal {
    fn cmp(&self, other: &Self) -> Ordering {
        let size = |number: &Self| (!number.digits.is_empty(), number.magnitude());
        let by_size = size(self).cmp(&size(other)).then_with(|| self.digits.cmp(&other.digits));
        other.negative.cmp(&self.negative).then(if self.negative {
            by_size.reverse()
        } else {
            by_size
        })
    }
}

impl PartialOrd for Decimal {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Decimal {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Decimal {}

#[cfg(test)]
mod tests {
    use super::*;

    fn number(text: &str) -> Decimal {
        Decimal::parse(text).unwrap()
    }

    #[test]
    fn spelling_changes_neither_the_value_nor_the_places_written() {
        for (text, plain) in [
            ("1e2", "100"),
            ("+007.50", "7.50"),
            (".5", "0.5"),
            ("-0.0", "0.0"),
            ("-12.5E-3", "-0.0125"),
            ("5.", "5"),
        ] {
            assert_eq!((number(text).to_string().as_str(), number(text)), (plain, number(plain)));
        }
        for text in
            ["", "-", ".", "1,5", " 1", "1e", "e1", "1.2.3", "NaN", "0x10", "1e999999999", "--1"]
        {
            assert!(Decimal::parse(text).is_none(), "{text}");
        }
    }

    #[test]
    fn order_is_exact() {
        let rising = [
            "-1e400",
            "-2",
            "-1.5",
            "-1e-400",
            "0",
            "0.05",
            "0.1",
            "9007199254740992",
            "9007199254740993",
            "1e400",
        ];
        assert!(rising.map(number).is_sorted_by(|a, b| a < b));
    }

    #[test]
    fn conversions_are_exact_or_none() {
        assert_eq!(
            ["1.00", "1e2", "1.5", "1e40"].map(|text| number(text).scaled(0)),
            [Some(1), Some(100), None, None]
        );
        let floats = ["0.10", "0.10000000000000001", "9007199254740993", "1e400", "1e-400"]
            .map(|text| number(text).to_float::<f64>());
        assert_eq!(floats, [Some(0.1), Some(0.1), None, None, None]);
        assert_eq!(number("16777217").to_float::<f32>(), None);
    }
}

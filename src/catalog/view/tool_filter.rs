//! The `X-Mcp-Tools` header, with which a caller narrows its own list of tools.

use http::HeaderValue;

use crate::wire::RpcError;

const MAX_HEADER_BYTES: usize = 4096;
/// Globs are ASCII, so all other letters are alike to them, and count as this one.
const OTHER_LETTER: u8 = 128;
const BITS: usize = u64::BITS as usize;

/// Matches a name against all the globs at once, by the Shift-And algorithm.
///
/// Any caller can send new globs with each request. A compiled automaton for a few hundred takes
/// megabytes, and trying them in turn takes a second for a long list.
///
/// Each place in a glob is one bit, and a set bit says that the name so far can lead there.
#[derive(Default)]
pub struct ToolFilter {
    words: Vec<Places>,
    place_count: usize,
}

/// What is known of 64 places.
struct Places {
    starts: u64,
    ends: u64,
    /// Those with a `*`, where a name may stay for any letter.
    stars: u64,
    /// For each letter, those that it leads to from the place before.
    reached_by: [u64; OTHER_LETTER as usize + 1],
}

impl ToolFilter {
    pub fn parse(value: &HeaderValue) -> Result<Self, RpcError> {
        let invalid =
            |why: &str| RpcError::invalid_params(format!("X-Mcp-Tools is invalid: {why}."));
        // Commas separate the globs here, so they can't also separate alternatives in braces.
        let text = match value.to_str() {
            Ok(text) if text.len() <= MAX_HEADER_BYTES && !text.contains('{') => text,
            _ => return Err(invalid("it takes up to 4096 bytes of ASCII, and no braces")),
        };
        let mut filter = Self::default();
        for glob in text.split(',') {
            let added = filter.add_glob(glob.trim().as_bytes());
            added.ok_or_else(|| invalid("a `[` has no `]`"))?;
        }
        Ok(filter)
    }

    fn add_glob(&mut self, mut rest: &[u8]) -> Option<()> {
        self.add_place(|_| false);
        self.mark_last_place(|it| &mut it.starts);
        while let Some(&next) = rest.split_off_first() {
            match next {
                b'*' => self.mark_last_place(|it| &mut it.stars),
                b'?' => self.add_place(|_| true),
                b'[' => self.add_place(read_class(&mut rest)?),
                _ => self.add_place(|letter| letter == next),
            }
        }
        self.mark_last_place(|it| &mut it.ends);
        Some(())
    }

    fn add_place(&mut self, is_reached_by: impl Fn(u8) -> bool) {
        if self.place_count.is_multiple_of(BITS) {
            self.words.push(Places {
                starts: 0,
                ends: 0,
                stars: 0,
                reached_by: [0; _],
            });
        }
        self.place_count += 1;
        for letter in (0..=OTHER_LETTER).filter(|&letter| is_reached_by(letter)) {
            self.mark_last_place(|it| &mut it.reached_by[usize::from(letter)]);
        }
    }

    fn mark_last_place(&mut self, set: impl FnOnce(&mut Places) -> &mut u64) {
        let place = self.place_count - 1;
        *set(&mut self.words[place / BITS]) |= 1 << (place % BITS);
    }

    pub fn matches(&self, name: &str) -> bool {
        let mut reached = Vec::from_iter(self.words.iter().map(|it| it.starts));
        for letter in name.chars() {
            let letter = (letter as usize).min(OTHER_LETTER.into());
            let mut carry = 0;
            for (bits, places) in reached.iter_mut().zip(&self.words) {
                let moved = (*bits << 1 | carry) & places.reached_by[letter];
                carry = *bits >> (BITS - 1);
                *bits = moved | (*bits & places.stars);
            }
        }
        (reached.iter().zip(&self.words)).any(|(bits, places)| bits & places.ends != 0)
    }
}

/// Reads what follows a `[`, and returns whether a letter is in that class.
fn read_class<'a>(rest: &mut &'a [u8]) -> Option<impl Fn(u8) -> bool + use<'a>> {
    let is_negated = matches!(rest.first(), Some(b'!' | b'^'));
    let class = &rest[usize::from(is_negated)..];
    // A `]` that comes first is a member.
    let length = class.iter().skip(1).position(|&it| it == b']')? + 1;
    *rest = &class[length + 1..];
    Some(move |letter| is_member(&class[..length], letter) != is_negated)
}

fn is_member(mut members: &[u8], letter: u8) -> bool {
    loop {
        let (range, rest) = match members {
            [low, b'-', high, rest @ ..] => (*low..=*high, rest),
            [only, rest @ ..] => (*only..=*only, rest),
            [] => return false,
        };
        if range.contains(&letter) {
            return true;
        }
        members = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Globs;

    #[test]
    fn globs_match_what_they_would_in_the_config() {
        let parts = [
            "a", "b", "_", "*", "**", "?", "[ab]", "[!a]", "[^b]", "[_-a]", "[]b]",
        ];
        let mut random = fastrand::Rng::with_seed(1);
        let mut some_of = |parts: &[&str]| -> String {
            let count = random.usize(2..8);
            (0..count)
                .map(|_| parts[random.usize(..parts.len())])
                .collect()
        };
        // Thirty globs span several words.
        for count in [1, 2, 30].repeat(60) {
            let patterns = Vec::from_iter((0..count).map(|_| some_of(&parts)));
            let filter = ToolFilter::parse(&patterns.join(",").parse().unwrap());
            let (filter, globs) = (filter.ok().unwrap(), Globs::new(patterns).unwrap());
            for name in (0..50).map(|_| some_of(&parts[..3])) {
                assert_eq!(
                    filter.matches(&name),
                    globs.matches(&name),
                    "{globs:?} {name}"
                );
            }
        }
    }
}

//! Finds where a JSON value ends, and checks it on the way. Nothing is decoded.
//!
//! It accepts exactly what `serde_json` does, which the tests and the fuzzer hold it to. Skipping with
//! `serde_json` itself would be a third of the CPU of a large reply.

use wide::u8x16;

use super::JsonError;

type Scanned = Result<(), JsonError>;

pub struct Scanner<'a> {
    text: &'a str,
    at: usize,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, at: 0 }
    }

    /// How many bytes have been passed.
    pub fn at(&self) -> usize {
        self.at
    }

    /// The first byte of the next token, once the white space before it is passed.
    pub fn peek(&mut self) -> Option<u8> {
        loop {
            match self.text.as_bytes().get(self.at) {
                Some(b' ' | b'\t' | b'\n' | b'\r') => self.at += 1,
                next => return next.copied(),
            }
        }
    }

    /// Passes the next token if it is `mark`.
    pub fn take(&mut self, mark: u8) -> bool {
        let is_next = self.peek() == Some(mark);
        self.at += usize::from(is_next);
        is_next
    }

    pub fn expect(&mut self, mark: u8, what: &'static str) -> Scanned {
        if self.take(mark) {
            Ok(())
        } else {
            self.lacks(what)
        }
    }

    pub fn end(&mut self) -> Scanned {
        if self.peek().is_none() {
            Ok(())
        } else {
            self.lacks("the end")
        }
    }

    pub fn value(&mut self) -> Result<&'a str, JsonError> {
        self.text_of(Self::pass_value)
    }

    /// With its quotes.
    pub fn key(&mut self) -> Result<&'a str, JsonError> {
        self.text_of(Self::pass_string)
    }

    fn text_of(&mut self, pass: impl FnOnce(&mut Self) -> Scanned) -> Result<&'a str, JsonError> {
        self.peek();
        let start = self.at;
        pass(self).map(|()| &self.text[start..self.at])
    }

    /// It doesn't recurse, so no depth overflows the stack.
    fn pass_value(&mut self) -> Scanned {
        let mut closers = Vec::new();
        loop {
            if let Some(closer) = self.scalar_or_opening()? {
                closers.push(closer);
            } else {
                while closers.pop_if(|closer| self.take(*closer)).is_some() {}
                if closers.is_empty() {
                    return Ok(());
                }
                self.expect(b',', "a comma or a closing bracket")?;
            }
            if closers.last() == Some(&b'}') {
                self.pass_string()?;
                self.expect(b':', "a colon")?;
            }
        }
    }

    /// Gives the closing bracket to wait for, if it has opened an array or an object with something in it.
    fn scalar_or_opening(&mut self) -> Result<Option<u8>, JsonError> {
        match self.peek() {
            Some(opener @ (b'[' | b'{')) => {
                self.at += 1;
                let closer = if opener == b'[' { b']' } else { b'}' };
                return Ok((!self.take(closer)).then_some(closer));
            }
            Some(b'"') => self.pass_string(),
            Some(b'-' | b'0'..=b'9') => self.pass_number(),
            _ if self.skip(b"true") || self.skip(b"false") || self.skip(b"null") => Ok(()),
            _ => self.lacks("a value"),
        }
        .map(|()| None)
    }

    fn pass_string(&mut self) -> Scanned {
        self.expect(b'"', "a string")?;
        loop {
            self.at += plain_length(self.rest());
            self.at += match self.rest() {
                [b'"', ..] => break,
                [
                    b'\\',
                    b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't',
                    ..,
                ] => 2,
                [b'\\', b'u', a, b, c, d, ..]
                    if [a, b, c, d].iter().all(|digit| digit.is_ascii_hexdigit()) =>
                {
                    6
                }
                [b'\\', ..] => return self.lacks("a valid escape"),
                [_, ..] => return self.lacks("an escape in place of a control character"),
                [] => return self.lacks("a closing quote"),
            };
        }
        self.at += 1;
        Ok(())
    }

    fn pass_number(&mut self) -> Scanned {
        self.skip(b"-");
        if !self.skip(b"0") {
            self.pass_digits()?;
        }
        if self.skip(b".") {
            self.pass_digits()?;
        }
        if self.skip(b"e") || self.skip(b"E") {
            let _ = self.skip(b"+") || self.skip(b"-");
            self.pass_digits()?;
        }
        Ok(())
    }

    fn pass_digits(&mut self) -> Scanned {
        let count = self
            .rest()
            .iter()
            .take_while(|byte| byte.is_ascii_digit())
            .count();
        self.at += count;
        if count > 0 {
            Ok(())
        } else {
            self.lacks("a digit")
        }
    }

    /// Passes `bytes` if they come right here, with no white space first.
    fn skip<const N: usize>(&mut self, bytes: &[u8; N]) -> bool {
        let is_next = self.rest().first_chunk() == Some(bytes);
        self.at += if is_next { N } else { 0 };
        is_next
    }

    fn rest(&self) -> &'a [u8] {
        &self.text.as_bytes()[self.at..]
    }

    #[cold]
    fn lacks(&self, what: &'static str) -> Scanned {
        Err(JsonError::Expected(what, self.at))
    }
}

/// How many bytes come before the first quote, backslash or control character. Looks at sixteen at once.
fn plain_length(bytes: &[u8]) -> usize {
    let (blocks, last) = bytes.as_chunks::<16>();
    for (index, block) in blocks.iter().enumerate() {
        let block = u8x16::from_array(*block);
        let is_control = block.min(u8x16::splat(0x1f)).simd_eq(block);
        let stops =
            (is_control | block.simd_eq(u8x16::splat(b'"')) | block.simd_eq(u8x16::splat(b'\\')))
                .to_bitmask();
        if stops != 0 {
            return index * 16 + stops.trailing_zeros() as usize;
        }
    }
    blocks.len() * 16
        + last
            .iter()
            .take_while(|byte| !matches!(byte, ..0x20 | b'"' | b'\\'))
            .count()
}

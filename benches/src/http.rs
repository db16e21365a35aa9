//! Just enough HTTP/1.1 to cost next to nothing.

use std::io::{self, BufRead, BufReader, Read};
use std::net::TcpStream;

pub type Stream = BufReader<TcpStream>;

/// Reads the head and the body of one request or response.
pub fn read(stream: &mut Stream) -> io::Result<(String, String)> {
    let head = read_head(stream)?;
    let mut body = Vec::new();
    if header(&head, "transfer-encoding").is_some() {
        while read_chunk(stream, &mut body)? > 0 {}
    } else if let Some(length) = header(&head, "content-length") {
        let length = length.parse().map_err(io::Error::other)?;
        read_bytes(stream, length, &mut body)?;
    }
    let body = String::from_utf8(body).map_err(io::Error::other)?;
    Ok((head, body))
}

/// Puts the names of headers in lower case, so that `header` finds them.
pub fn read_head(stream: &mut Stream) -> io::Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        let start = head.len();
        if stream.read_line(&mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let name_end = head[start..].find(':').map_or(start, |colon| start + colon);
        head[start..name_end].make_ascii_lowercase();
    }
    Ok(head)
}

/// Appends one chunk to `body`, and returns its length. The last chunk is empty.
pub fn read_chunk(stream: &mut Stream, body: &mut Vec<u8>) -> io::Result<usize> {
    let mut line = String::new();
    stream.read_line(&mut line)?;
    let length = u64::from_str_radix(line.trim(), 16).map_err(io::Error::other)?;
    let length = read_bytes(stream, length, body)?;
    // A line break follows each chunk.
    stream.read_line(&mut line)?;
    Ok(length)
}

fn read_bytes(stream: &mut Stream, length: u64, body: &mut Vec<u8>) -> io::Result<usize> {
    body.reserve(length as usize);
    stream.take(length).read_to_end(body)
}

pub fn header<'a>(head: &'a str, name: &str) -> Option<&'a str> {
    head.lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
        .map(str::trim)
}

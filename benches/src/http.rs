//! Just enough HTTP/1.1 to cost next to nothing.

use std::io::{self, BufRead, BufReader, Read};
use std::net::TcpStream;

/// Reads one request or response: its head in lower case but for the values, and its body.
pub fn read(stream: &mut BufReader<TcpStream>) -> io::Result<(String, String)> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        let start = head.len();
        if stream.read_line(&mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let name_end = head[start..].find(':').map_or(start, |colon| start + colon);
        head[start..name_end].make_ascii_lowercase();
    }
    let mut body = Vec::new();
    let mut take = |stream: &mut BufReader<TcpStream>, length: u64| {
        body.reserve(length as usize);
        stream.take(length).read_to_end(&mut body)
    };
    if header(&head, "transfer-encoding").is_none() {
        take(
            stream,
            header(&head, "content-length")
                .and_then(|length| length.parse().ok())
                .unwrap_or(0),
        )?;
    }
    while header(&head, "transfer-encoding").is_some() {
        let mut line = String::new();
        stream.read_line(&mut line)?;
        let length = take(
            stream,
            u64::from_str_radix(line.trim(), 16).map_err(io::Error::other)?,
        )?;
        stream.read_line(&mut line)?;
        if length == 0 {
            break;
        }
    }
    Ok((head, String::from_utf8(body).map_err(io::Error::other)?))
}

pub fn header<'a>(head: &'a str, name: &str) -> Option<&'a str> {
    head.lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
        .map(str::trim)
}

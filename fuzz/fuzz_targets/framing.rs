//! Lines and events come out the same however the stream is cut. The first two bytes choose the cut and the limit.

#![no_main]

use bytes::{Bytes, BytesMut};
use mcp_sidecar_fuzz::wire::{Frame, LineDecoder, MemoryBudget, Priority, SseDecoder, SseEvent};
use tokio_util::codec::Decoder;

fn decode(
    stream: &[u8],
    chunk_size: usize,
    limit: usize,
) -> (Vec<Frame>, Vec<SseEvent>, Option<String>) {
    let reservation = || MemoryBudget::with_message_limit(limit).reserve(Priority::Reply);
    let (mut by_line, mut by_event) = (
        LineDecoder::new(reservation()),
        SseDecoder::new(reservation()),
    );
    let (mut buffer, mut lines, mut events) = (BytesMut::new(), Vec::new(), Vec::new());
    for chunk in stream.chunks(chunk_size) {
        buffer.extend_from_slice(chunk);
        lines.extend(std::iter::from_fn(|| {
            by_line.decode(&mut buffer).expect("framing never fails")
        }));
        assert!(buffer.len() <= limit + 1);
        let mut chunk = Bytes::copy_from_slice(chunk);
        events.extend(std::iter::from_fn(|| by_event.decode(&mut chunk)));
    }
    lines.extend(
        by_line
            .decode_eof(&mut buffer)
            .expect("framing never fails"),
    );
    (lines, events, by_event.last_id)
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [size, limit, stream @ ..] = data else {
        return;
    };
    let whole = decode(stream, usize::MAX, usize::from(*limit) + 1);
    assert_eq!(
        decode(stream, usize::from(*size) + 1, usize::from(*limit) + 1),
        whole
    );
    whole.0.into_iter().for_each(|line| drop(line.parse()));
});

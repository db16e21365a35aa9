//! A small HTTP service inside the test: a hook, a token endpoint or a key set.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde_json::Value;

/// `answer` gets the path with its query, and the body. A redirect's value is its location. Returns the origin.
pub async fn service(
    answer: impl Fn(&str, &str) -> (u16, Value) + Send + Sync + 'static,
) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (origin, answer) = (
        format!("http://{}", listener.local_addr().unwrap()),
        Arc::new(answer),
    );
    let respond = move |request: http::Request<Incoming>| {
        let answer = answer.clone();
        async move {
            let (head, body) = request.into_parts();
            let (status, value) = answer(
                &head.uri.to_string(),
                str::from_utf8(&body.collect().await.unwrap().to_bytes()).unwrap(),
            );
            let header = value
                .as_str()
                .map_or(("content-type", "application/json"), |location| {
                    ("location", location)
                });
            let response = http::Response::builder()
                .status(status)
                .header(header.0, header.1);
            Ok::<_, Infallible>(
                response
                    .body(Full::new(Bytes::from(value.to_string())))
                    .unwrap(),
            )
        }
    };
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let service = hyper::service::service_fn(respond.clone());
            tokio::spawn(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(socket), service),
            );
        }
    });
    origin
}

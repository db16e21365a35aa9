//! `serve`

use std::net::{Ipv4Addr, SocketAddr};

use super::terminal::tell;
use super::{Exit, Options};
use crate::app::{Serve, ServeError, Setup};
use crate::config::parse_address;
use crate::telemetry::logs::LogFormat;

#[derive(clap::Args)]
pub struct Args {
    /// Where MCP is served [env: MCP_SIDECAR_LISTEN] [default: 127.0.0.1:7300]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    /// Where probes, metrics, the status page and the admin API are served [env: MCP_SIDECAR_OPS_LISTEN] [default: 127.0.0.1:7301]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    ops_listen: Option<SocketAddr>,
    /// Serve one client on stdin and stdout, and listen only where a flag says so
    #[arg(long)]
    stdio: bool,
    /// The profile that the stdio client gets
    #[arg(long, requires = "stdio", value_name = "NAME")]
    profile: Option<String>,
}

pub fn run(args: Args, options: &Options) -> Result<(), Exit> {
    options.run(async |setup: Setup| {
        let address = |flag: Option<SocketAddr>, variable: &str, configured| match (
            flag,
            std::env::var(variable),
        ) {
            _ if flag.is_some() || args.stdio => Ok(flag),
            (_, Ok(text)) if !text.is_empty() => parse_address(&text)
                .map(Some)
                .map_err(|error| Exit::Misuse(format!("{variable}: {error}"))),
            _ => Ok(Some(configured)),
        };
        let serve = Serve {
            listen: address(
                args.listen,
                "MCP_SIDECAR_LISTEN",
                setup.config.settings.listen,
            )?,
            ops_listen: address(
                args.ops_listen,
                "MCP_SIDECAR_OPS_LISTEN",
                setup.config.settings.ops_listen,
            )?,
            stdio: args
                .stdio
                .then(|| super::find_profile(&setup, args.profile.as_deref()))
                .transpose()?,
        };
        if let Some(advice) = options.missing_config() {
            tracing::warn!("{advice}");
        }
        let served = serve
            .run(setup, |mcp, ops| announce(options.log_format, mcp, ops))
            .await;
        served.map_err(|error| match error {
            ServeError::Config(text) => Exit::Misuse(text),
            error => Exit::Failed(error.to_string()),
        })
    })
}

fn announce(format: LogFormat, mcp: Option<SocketAddr>, ops: Option<SocketAddr>) {
    let url = |mut address: SocketAddr, path| {
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        format!("http://{address}{path}")
    };
    let (mcp, ops) = (
        mcp.map(|address| url(address, "/mcp")),
        ops.map(|address| url(address, "/")),
    );
    if format == LogFormat::Json {
        return tracing::info!(mcp, ops, "listening");
    }
    if let Some(url) = mcp {
        tell(format!("MCP is at {url}. To connect a client, give it:"));
        tell(format!(
            r#"  {{"mcpServers": {{"sidecar": {{"type": "http", "url": "{url}"}}}}}}"#
        ));
    }
    if let Some(url) = ops {
        tell(format!(
            "The status page is at {url}, beside /metrics, /healthz and /readyz."
        ));
    }
}

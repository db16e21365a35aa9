//! The `serve` command runs the proxy, over HTTP or on stdin and stdout, until it is stopped.

use std::fmt::Display;
use std::net::{Ipv4Addr, SocketAddr};

use super::terminal::print_stderr;
use super::{Exit, Options, browser};
use crate::app::{Serve, Setup, admin_token, random_token};
use crate::config::parse_address;
use crate::replicas::AdvertisedAddress;
use crate::telemetry::logs::LogFormat;

#[derive(clap::Args)]
pub struct Args {
    /// Where MCP is served [env: MCP_SIDECAR_LISTEN] [default: 127.0.0.1:7300]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    /// Where probes, metrics, the status page and the admin API are served [env: MCP_SIDECAR_OPS_LISTEN] [default: 127.0.0.1:7301]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    ops_listen: Option<SocketAddr>,
    /// Where other replicas reach the MCP listener: a host, with or without a port [env: MCP_SIDECAR_ADVERTISE] [default: the --listen address]
    #[arg(long, value_name = "ADDR")]
    advertise: Option<AdvertisedAddress>,
    /// Serve one client on stdin and stdout, and listen only where a flag says so
    #[arg(long)]
    stdio: bool,
    /// Open the status page, signed in. Without MCP_SIDECAR_ADMIN_TOKEN, this makes a token for this run
    #[arg(long, conflicts_with = "stdio")]
    open: bool,
    /// The profile that the stdio client gets
    #[arg(long, requires = "stdio", value_name = "NAME")]
    profile: Option<String>,
}

pub fn run(args: Args, options: &Options) -> Result<(), Exit> {
    options.run(async |setup: Setup| {
        let (listen, ops_listen) = if args.stdio {
            // With `--stdio`, only a flag opens a listener.
            (args.listen, args.ops_listen)
        } else {
            let settings = &setup.config.settings;
            let mcp = flag_or_variable(args.listen, "MCP_SIDECAR_LISTEN", parse_address)?;
            let ops = flag_or_variable(args.ops_listen, "MCP_SIDECAR_OPS_LISTEN", parse_address)?;
            (
                mcp.or(Some(settings.listen)),
                ops.or(Some(settings.ops_listen)),
            )
        };
        let stdio = if args.stdio {
            Some(super::find_profile(&setup, args.profile.as_deref())?)
        } else {
            None
        };
        let admin_token = admin_token().or_else(|| args.open.then(random_token));
        let serve = Serve {
            admin_token: admin_token.clone(),
            listen,
            ops_listen,
            advertise: flag_or_variable(args.advertise, "MCP_SIDECAR_ADVERTISE", str::parse)?,
            stdio,
        };
        if let Some(advice) = options.missing_config_advice() {
            tracing::warn!("{advice}");
        }
        let scheme = if setup.config.settings.tls.is_some() {
            "https"
        } else {
            "http"
        };
        let served = serve
            .run(setup, |mcp, ops| {
                let mcp = mcp.map(|address| url(scheme, address, "/mcp"));
                let ops = ops.map(|address| url(scheme, address, "/"));
                if let (true, Some(page), Some(token)) = (args.open, &ops, &admin_token) {
                    browser::open_status_page(page, token.expose());
                }
                announce(options.log_format, mcp, ops)
            })
            .await;
        Ok(served?)
    })
}

/// A flag's value, or else that of its environment variable.
fn flag_or_variable<T, E: Display>(
    flag: Option<T>,
    variable: &str,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>, Exit> {
    match std::env::var(variable) {
        Ok(text) if flag.is_none() && !text.is_empty() => parse(&text)
            .map(Some)
            .map_err(|error| Exit::Misuse(format!("{variable}: {error}"))),
        _ => Ok(flag),
    }
}

fn url(scheme: &str, mut address: SocketAddr, path: &str) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    format!("{scheme}://{address}{path}")
}

/// Reports where the listeners are: as a log line if logs are JSON, and otherwise as advice.
fn announce(format: LogFormat, mcp: Option<String>, ops: Option<String>) {
    if format == LogFormat::Json {
        tracing::info!(mcp, ops, "listening");
        return;
    }
    if let Some(url) = mcp {
        print_stderr(format!("MCP is at {url}. To connect a client, give it:"));
        print_stderr(format!(
            r#"  {{"mcpServers": {{"sidecar": {{"type": "http", "url": "{url}"}}}}}}"#
        ));
    }
    if let Some(url) = ops {
        print_stderr(format!(
            "The status page is at {url}, beside /metrics, /healthz and /readyz."
        ));
    }
}

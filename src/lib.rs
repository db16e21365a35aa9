mod config;
mod wire;

//! The admin API, the state and replicas.

mod admin;
mod calls;
mod following;
mod operating;
mod postgres;
mod records;
mod replica_failures;
mod replicas;
mod second_day;
mod state;

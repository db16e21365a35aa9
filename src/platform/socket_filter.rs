//! A seccomp filter for the ways to the network that Landlock doesn't see.
//!
//! Landlock checks `bind` and `connect` on TCP and UDP. It misses other protocols, such as Multipath
//! TCP, a connection that `sendto` opens, and a `listen` that picks its own port.

use std::collections::BTreeMap;

use libc::c_int;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq, Ne};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

/// The arguments of `socket`.
const FAMILY: u8 = 0;
const TYPE: u8 = 1;
const PROTOCOL: u8 = 2;
/// The rest of the type is flags.
const TYPE_MASK: u64 = 0xf;

/// Without `allows_tcp`, only sockets within the machine can be made. With it, TCP and UDP too.
pub fn compile(allows_tcp: bool) -> Result<BpfProgram, BackendError> {
    let fast_open = |flags| {
        rule(&[(
            flags,
            MaskedEq(libc::MSG_FASTOPEN as u64),
            libc::MSG_FASTOPEN,
        )])
    };
    // A call with no rules is always refused. `io_uring` can make sockets unseen.
    let mut refused = BTreeMap::from([
        (libc::SYS_io_uring_setup, Vec::new()),
        (libc::SYS_socket, refused_sockets(allows_tcp)?),
        (libc::SYS_sendto, vec![fast_open(3)?]),
        (libc::SYS_sendmsg, vec![fast_open(2)?]),
        (libc::SYS_sendmmsg, vec![fast_open(3)?]),
    ]);
    // The x32 ABI has the same calls under other numbers.
    #[cfg(target_arch = "x86_64")]
    {
        const X32: i64 = 0x4000_0000;
        let (sendmsg, sendmmsg) = (518, 538);
        let calls = [
            libc::SYS_io_uring_setup,
            libc::SYS_socket,
            libc::SYS_sendto,
            sendmsg,
            sendmmsg,
        ];
        refused.extend(calls.map(|number| (X32 | number, Vec::new())));
    }
    let denial = SeccompAction::Errno(libc::EACCES as u32);
    let architecture = std::env::consts::ARCH.try_into()?;
    SeccompFilter::new(refused, SeccompAction::Allow, denial, architecture)?.try_into()
}

fn refused_sockets(allows_tcp: bool) -> Result<Vec<SeccompRule>, BackendError> {
    let mut other_family = vec![(FAMILY, Ne, libc::AF_UNIX), (FAMILY, Ne, libc::AF_NETLINK)];
    let mut rules = Vec::new();
    if allows_tcp {
        for family in [libc::AF_INET, libc::AF_INET6] {
            other_family.push((FAMILY, Ne, family));
            rules.push(rule(&[
                (FAMILY, Eq, family),
                (PROTOCOL, Ne, 0),
                (PROTOCOL, Ne, libc::IPPROTO_TCP),
                (PROTOCOL, Ne, libc::IPPROTO_UDP),
            ])?);
            // This type's default protocol is SCTP.
            rules.push(rule(&[
                (FAMILY, Eq, family),
                (TYPE, MaskedEq(TYPE_MASK), libc::SOCK_SEQPACKET),
            ])?);
        }
    }
    rules.push(rule(&other_family)?);
    Ok(rules)
}

/// Matches if each argument, given by its index, compares so with its value.
fn rule(conditions: &[(u8, SeccompCmpOp, c_int)]) -> Result<SeccompRule, BackendError> {
    let conditions = conditions.iter().map(|(argument, comparison, value)| {
        SeccompCondition::new(
            *argument,
            SeccompCmpArgLen::Dword,
            comparison.clone(),
            *value as u64,
        )
    });
    SeccompRule::new(conditions.collect::<Result<_, _>>()?)
}

//! Confines a process with Landlock and seccomp, which need no privilege.

use std::path::PathBuf;

#[cfg(target_os = "linux")]
pub use self::linux::{Restraint, unenforced};
#[cfg(not(target_os = "linux"))]
pub use self::unsupported::{Restraint, unenforced};

/// All that a process and its descendants may reach. A path stands for everything beneath it.
#[derive(Clone)]
#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub struct Confinement {
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    /// If set, it may only connect to these TCP ports, and use DNS if there are any.
    pub ports: Option<Vec<u16>>,
    /// For each process.
    pub max_memory_bytes: Option<u64>,
}

#[cfg(target_os = "linux")]
mod linux {
    use std::io;

    use landlock::{
        ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, NetPort, Ruleset, RulesetAttr,
        RulesetCreated, RulesetCreatedAttr, RulesetError, RulesetStatus, Scope, path_beneath_rules,
    };
    use rustix::process::{self, Resource, Rlimit};
    use rustix::thread::{self, CapabilitySet, CapabilitySets};
    use seccompiler::BpfProgram;

    use super::Confinement;
    use crate::platform::socket_filter;

    /// What this version adds to the required ones is used where the kernel has it.
    const NEWEST: ABI = ABI::V10;
    /// Before this version, any file could be truncated.
    const OLDEST_FOR_FILES: ABI = ABI::V3;
    const OLDEST_FOR_NETWORK: ABI = ABI::V4;
    const DNS_PORT: u16 = 53;

    /// A confinement that is ready to be applied between fork and exec.
    pub struct Restraint {
        ruleset: RulesetCreated,
        socket_filter: Option<BpfProgram>,
        max_memory_bytes: Option<u64>,
    }

    fn strict_ruleset() -> Ruleset {
        Ruleset::default().set_compatibility(CompatLevel::HardRequirement)
    }

    /// What this kernel lets a confined process do that a newer one would not.
    pub fn unenforced() -> Vec<&'static str> {
        let features = [
            (
                strict_ruleset().scope(Scope::Signal),
                "signal other processes",
            ),
            (
                strict_ruleset().handle_access(AccessFs::ResolveUnix),
                "connect to Unix sockets",
            ),
            (
                strict_ruleset().handle_access(AccessNet::ConnectSendUdp),
                "send UDP to any port if `network` lists some",
            ),
        ];
        features
            .into_iter()
            .filter(|(probe, _)| probe.is_err())
            .map(|(_, freedom)| freedom)
            .collect()
    }

    impl Restraint {
        /// Fails if the kernel can't confine files, or the network if that is asked for.
        pub fn new(confinement: &Confinement) -> io::Result<Self> {
            let unsupported =
                |needs: &str| io::Error::other(format!("the kernel can't confine it: {needs}"));
            let mut required = strict_ruleset()
                .handle_access(AccessFs::from_all(OLDEST_FOR_FILES))
                .map_err(|_| {
                    unsupported("`sandbox` needs Linux 6.2 or later, with Landlock enabled")
                })?;
            if confinement.ports.is_some() {
                required = required
                    .handle_access(AccessNet::from_all(OLDEST_FOR_NETWORK))
                    .map_err(|_| unsupported("`sandbox.network` needs Linux 6.7 or later"))?;
            }
            let ruleset = add_rules(required, confinement)
                .map_err(|error| unsupported(&error.to_string()))?;
            let ports = confinement.ports.as_ref();
            let socket_filter = ports.map(|ports| socket_filter::compile(!ports.is_empty()));
            Ok(Self {
                ruleset,
                socket_filter: socket_filter
                    .transpose()
                    .map_err(|error| unsupported(&error.to_string()))?,
                max_memory_bytes: confinement.max_memory_bytes,
            })
        }

        /// Confines the calling process. This only makes system calls.
        pub fn apply(self) -> io::Result<()> {
            if let Some(bytes) = self.max_memory_bytes {
                // A limit on address space would stop Node, which reserves far more than it uses.
                process::setrlimit(
                    Resource::Data,
                    Rlimit {
                        current: Some(bytes),
                        maximum: Some(bytes),
                    },
                )?;
            }
            // Root could get around the rules with its capabilities. With `no_new_privs`, which
            // Landlock sets, no program gives them back.
            let none = CapabilitySet::empty();
            thread::set_capabilities(
                None,
                CapabilitySets {
                    effective: none,
                    permitted: none,
                    inheritable: none,
                },
            )?;
            if let Some(filter) = &self.socket_filter {
                seccompiler::apply_filter(filter).or(Err(rustix::io::Errno::PERM))?;
            }
            match self.ruleset.restrict_self() {
                Ok(status)
                    if status.ruleset != RulesetStatus::NotEnforced && status.no_new_privs =>
                {
                    Ok(())
                }
                _ => Err(rustix::io::Errno::PERM.into()),
            }
        }
    }

    fn add_rules(
        required: Ruleset,
        confinement: &Confinement,
    ) -> Result<RulesetCreated, RulesetError> {
        let mut ruleset = required
            .set_compatibility(CompatLevel::BestEffort)
            .handle_access(AccessFs::from_all(NEWEST))?
            .scope(Scope::from_all(NEWEST))?;
        let mut port_rules = Vec::new();
        if let Some(ports) = &confinement.ports {
            ruleset = ruleset.handle_access(AccessNet::from_all(NEWEST))?;
            port_rules.extend(
                ports
                    .iter()
                    .map(|&port| NetPort::new(port, AccessNet::ConnectTcp)),
            );
            if !ports.is_empty() {
                port_rules.push(NetPort::new(DNS_PORT, AccessNet::ConnectSendUdp));
                port_rules.push(NetPort::new(0, AccessNet::BindUdp));
            }
        }
        let reading = AccessFs::Execute | AccessFs::ReadFile | AccessFs::ReadDir;
        let writing = AccessFs::from_all(NEWEST) & !(AccessFs::MakeChar | AccessFs::MakeBlock);
        ruleset
            .create()?
            .add_rules(path_beneath_rules(&confinement.read, reading))?
            .add_rules(path_beneath_rules(&confinement.write, writing))?
            .add_rules(port_rules.into_iter().map(Ok::<_, RulesetError>))
    }
}

#[cfg(not(target_os = "linux"))]
mod unsupported {
    use std::io;

    pub enum Restraint {}

    pub fn unenforced() -> Vec<&'static str> {
        Vec::new()
    }

    impl Restraint {
        pub fn new(_: &super::Confinement) -> io::Result<Self> {
            Err(io::Error::other(
                "`sandbox` works only on Linux; set it to false to run the server unconfined",
            ))
        }

        pub fn apply(self) -> io::Result<()> {
            match self {}
        }
    }
}

//! A view that is carried over from change to change must equal one that is built afresh.

use serde_json::json;

use super::section::SharedSections;
use super::*;
use crate::caller::Owner;
use crate::catalog::controls::Controls;
use crate::catalog::served::ServedLists;
use crate::catalog::served::listing::Listing;
use crate::config::{Config, ServerConfig, Sources};
use crate::telemetry::metrics::Metrics;

const MAX_NAME_LENGTH: usize = 64;

/// Two of its servers share a prefix, and two have none, so that names can clash in every way.
fn config() -> Config {
    let server = |prefix| json!({"command": "unused", "prefix": prefix});
    let text = json!({
        "mcpServers": {"a": server(""), "b": server("p"), "c": server(""), "d": server("p"), "e": server("e")},
        "sidecar": {"profiles": {"default": {"denyTools": ["*t1"]}}},
    });
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("config.json");
    std::fs::write(&path, text.to_string()).unwrap();
    Config::load(&path, &mut Sources::default()).unwrap()
}

fn random_listing(random: &mut fastrand::Rng) -> Option<Arc<Listing>> {
    let mut listing = Listing::default();
    listing.features.resources = true;
    for name in ["t1", "t2", "t3", "p__t2"] {
        let mut tool = json!({"name": name, "inputSchema": {"type": "object"}});
        if random.u8(..8) == 0 {
            tool["_meta"] = json!({"ui": {"resourceUri": "ui://t2"}});
        }
        let resource = json!({"name": name, "uri": format!("ui://{name}")});
        listing.tools.extend(random.bool().then(|| Json::of(&tool)));
        listing
            .resources
            .extend(random.bool().then(|| Json::of(&resource)));
    }
    Some(Arc::new(listing))
}

fn only_tool(name: &str) -> Option<Arc<Listing>> {
    let tool = json!({"name": name, "inputSchema": {"type": "object"}});
    Some(Arc::new(Listing {
        tools: vec![Json::of(&tool)],
        ..Listing::default()
    }))
}

fn server(config: &Arc<ServerConfig>, listing: Option<Arc<Listing>>) -> Arc<Server> {
    let controls = Controls::new(Metrics::new().server(&config.name), Default::default());
    let served = ServedLists::new(config, listing.as_ref().unwrap(), None);
    Server::new(config, &controls, listing, served)
}

fn servers(config: &Config, random: &mut fastrand::Rng) -> Vec<Arc<Server>> {
    let with_random_lists = |config| server(config, random_listing(random));
    config.servers.iter().map(with_random_lists).collect()
}

fn view(servers: &[Arc<Server>], profile: &Profile) -> Arc<View> {
    view_sharing(servers, profile, &SharedSections::default())
}

fn view_sharing(servers: &[Arc<Server>], profile: &Profile, shared: &SharedSections) -> Arc<View> {
    let inputs = ViewInputs {
        profile: Arc::new(profile.clone()),
        has_own_names: false,
        keeps_lists: true,
        max_name_length: MAX_NAME_LENGTH,
    };
    View::new(servers, inputs, shared)
}

#[test]
fn views_share_just_the_sections_that_come_out_the_same() {
    let config = config();
    let (hiding, plain) = (&config.settings.profiles["default"], Profile::default());
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let (servers, shared) = (servers(&config, &mut random), SharedSections::default());
        let views = [hiding, &plain].map(|profile| view_sharing(&servers, profile, &shared));
        let [one, other] = views.each_ref().map(|it| it.sections(ListKind::Tools));
        assert!(
            one.zip(other)
                .all(|(a, b)| a.routes.is_empty() || std::ptr::eq(a, b))
        );

        // Without the first server, others may get the names that it had.
        let fewer = view_sharing(&servers[1..], hiding, &shared);
        for kind in ListKind::ALL {
            let fresh = view(&servers[1..], hiding).list(kind, Era::Legacy, None);
            assert_eq!(fewer.list(kind, Era::Legacy, None), fresh);
        }
    }
}

#[test]
fn a_carried_over_view_equals_a_fresh_one() {
    let config = config();
    let profile = &config.settings.profiles["default"];
    let filter = ToolFilter::parse(&"*t2".parse().unwrap()).ok().unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let mut servers = servers(&config, &mut random);
    let mut carried = view(&servers, profile);
    let mut memo = DigestMemo::default();
    for _ in 0..500 {
        let changed = &mut servers[random.usize(..5)];
        *changed = server(&changed.config, random_listing(&mut random));
        carried = Arc::new(carried.with_servers(&servers, &SharedSections::default()));
        let fresh = view(&servers, profile);
        for kind in ListKind::ALL {
            assert_eq!(
                carried.list(kind, Era::Modern, None),
                fresh.list(kind, Era::Modern, None)
            );
        }
        assert!(carried.left_out_since(&fresh).is_empty());
        assert!(fresh.left_out_since(&carried).is_empty());
        assert_eq!(
            carried.digest(ListKind::Tools, Some(&filter), &mut memo),
            fresh.digest(ListKind::Tools, Some(&filter), &mut DigestMemo::default())
        );
    }
}

#[test]
fn a_change_rebuilds_no_section_that_it_cannot_affect() {
    let config = config();
    let mut random = fastrand::Rng::with_seed(1);
    let mut servers = servers(&config, &mut random);
    servers[4] = server(&servers[4].config, only_tool("x"));
    let before = view(&servers, &Profile::default());
    servers[0] = server(&servers[0].config, only_tool("y"));
    let after = before.with_servers(&servers, &SharedSections::default());
    let last_section = |view: &View| view.parts(ListKind::Tools)[4].clone();
    assert!(Arc::ptr_eq(&last_section(&before), &last_section(&after)));
}

#[test]
fn a_change_in_a_callers_own_lists_rebuilds_none_of_her_others() {
    let servers = servers(&config(), &mut fastrand::Rng::with_seed(1));
    let (shared, cache) = (view(&servers, &Profile::default()), ViewCache::new());
    let lasting = server(&servers[4].config, only_tool("x"));
    let last_part = |snapshot, first_tool| {
        let changing = server(&servers[0].config, only_tool(first_tool));
        let own = [(0, &changing), (4, &lasting)].into_iter();
        let view = cache.own_view(snapshot, &shared, own, || Owner::user("ann"));
        assert!(view.find(ListKind::Tools, first_tool).is_some());
        view.parts(ListKind::Tools)[4].clone()
    };
    let before = last_part(1, "y");
    assert!(Arc::ptr_eq(&before, &last_part(1, "z")));
    // Another snapshot may have another profile, which hides other tools.
    assert!(!Arc::ptr_eq(&before, &last_part(2, "z")));
}

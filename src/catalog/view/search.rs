//! Searches the tools of a view.

use std::sync::Arc;

use super::{Route, View};
use crate::catalog::search::{self, Embedder};
use crate::config::Embeddings;
use crate::wire::ListKind;

impl View {
    /// The tools that match a query, best first.
    pub(in crate::catalog) async fn search<'a>(
        self: &'a Arc<Self>,
        query: &str,
        embeddings: Option<(&Arc<Embedder>, &Arc<Embeddings>)>,
    ) -> impl Iterator<Item = &'a Route> + use<'a> {
        self.build_indexes().await;
        let parts = self.parts(ListKind::Tools);
        let indexes: Vec<_> = parts.iter().map(|part| part.section.index()).collect();
        // An index is shared with other profiles, so it also has the tools that this one hides.
        let positions = parts.iter().flat_map(|part| {
            (0..part.section.routes.len()).map(|position| part.is_served(position))
        });
        let scores = search::score(&indexes, query).into_iter().zip(positions);
        let mut scores: Vec<f32> = scores
            .filter_map(|(it, is_served)| is_served.then_some(it))
            .collect();

        if let Some((embedder, config)) = embeddings
            && let Some((query, vectors)) = embedder.vectors_for(config, query, &self.servers).await
        {
            let mut similarities = Vec::new();
            for (part, vectors) in parts.iter().zip(vectors) {
                let of_tools = part.routes().map(|route| vectors.get(&route.item.own_name));
                similarities.extend(of_tools.map(|vector| Some(vector?.similarity(&query))));
            }
            search::mix_in(&mut scores, &similarities);
        }

        let routes: Vec<&Route> = self.routes(ListKind::Tools).collect();
        let ranked = search::best_first(&scores).map(move |position| routes[position]);
        // A model that has seen a tool's name searches for it to get its definition.
        let named = self.find(ListKind::Tools, query.trim());
        let others =
            ranked.filter(move |route| named.is_none_or(|named| !std::ptr::eq(named, *route)));
        named.into_iter().chain(others)
    }

    /// Indexing thousands of tools takes too long for the thread that serves everyone's calls.
    async fn build_indexes(&self) {
        for part in self.parts(ListKind::Tools) {
            if !part.section.is_indexed() {
                let section = part.section.clone();
                let _ = tokio::task::spawn_blocking(move || _ = section.index()).await;
            }
        }
    }
}

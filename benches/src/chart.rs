//! The CPU figures as an SVG bar chart. Each group has a scale of its own.

use crate::subject::Kind;

const LINE: usize = 18;
const LONGEST_BAR: f64 = 520.0;

pub fn draw(rows: &[(&str, Vec<(Kind, f64)>)]) -> String {
    let title = r#"<text x="16" y="26" font-size="16">CPU of the proxy for each reply (less is better)</text>"#;
    let mut shapes = vec![title.to_owned()];
    let mut y = 34;
    for (name, costs) in rows {
        y += LINE + 6;
        shapes.push(format!(
            r#"<text x="16" y="{y}" font-weight="bold">{name}</text>"#
        ));
        let highest = costs.iter().map(|(_, cost)| *cost).fold(0.0, f64::max);
        for (kind, cost) in costs {
            y += LINE;
            let width = LONGEST_BAR * cost / highest;
            let colour = match kind {
                Kind::Sidecar => "#2563eb",
                Kind::Peer | Kind::Nginx => "#a8b0bd",
            };
            shapes.push(format!(r#"<text x="16" y="{y}">{}</text>"#, kind.name()));
            shapes.push(format!(
                r#"<rect x="110" y="{}" width="{width:.1}" height="13" fill="{colour}"/>"#,
                y - 11
            ));
            shapes.push(format!(
                r#"<text x="{:.1}" y="{y}">{cost:.0} µs</text>"#,
                116.0 + width
            ));
        }
    }
    let open = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {}" font-family="sans-serif" font-size="12">"#,
        y + LINE
    );
    format!(
        "{open}\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}\n</svg>\n",
        shapes.join("\n")
    )
}

//! Opens pages in the user's browser.

use crate::platform::process;

/// The token goes in the fragment, which a browser sends to no server.
pub fn open_status_page(page: &str, admin_token: &str) {
    let token =
        percent_encoding::utf8_percent_encode(admin_token, percent_encoding::NON_ALPHANUMERIC);
    open(&format!("{page}#token={token}"));
}

/// Starts `$BROWSER`, in which `%s` stands for the URL, or else the platform's opener. The URL is
/// passed as one argument and never goes through a shell.
pub fn open(url: &str) {
    let command = std::env::var("BROWSER")
        .ok()
        .filter(|command| !command.is_empty())
        .unwrap_or(process::OPENER.into());
    let mut words = if std::path::Path::new(&command).is_file() {
        vec![command]
    } else {
        shell_words::split(&command).unwrap_or_default()
    };
    if !words.iter().any(|word| word.contains("%s")) {
        words.push("%s".into());
    }
    if let [program, arguments @ ..] = &words[..] {
        let arguments = arguments.iter().map(|word| word.replace("%s", url));
        let _ = process::launch_detached(program, arguments);
    }
}

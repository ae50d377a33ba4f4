use jaq_core::{
    Compiler, Ctx, ValT, Vars, data,
    load::{Arena, File, Loader},
};
use jaq_json::Val;

/// Returns a test of JSON texts: whether the filter's first result is neither false nor null.
pub fn compile(code: &str) -> Result<impl Fn(&str) -> Result<bool, String> + use<>, String> {
    let (loader, arena) = (
        Loader::new(jaq_core::defs().chain(jaq_std::defs()).chain(jaq_json::defs())),
        Arena::default(),
    );
    let modules = loader.load(&arena, File { code, path: () }).map_err(|_| "it does not parse")?;
    let functions = jaq_core::funs().chain(jaq_std::funs()).chain(jaq_json::funs());
    let filter = Compiler::default().with_funs(functions).compile(modules).map_err(|errors| {
        format!(
            "{} is not defined",
            errors
                .iter()
                .flat_map(|(_, unknown)| unknown)
                .next()
                .map_or("a name", |(name, _)| name)
        )
    })?;
    Ok(move |json: &str| {
        let input = jaq_json::read::parse_single(json.as_bytes()).map_err(|why| why.to_string())?;
        let first = filter
            .id
            .run((Ctx::<data::JustLut<Val>>::new(&filter.lut, Vars::new([])), input))
            .next();
        // As in jq, an item that the filter cannot handle is not kept.
        Ok(first.is_some_and(|result| result.is_ok_and(|value| value.as_bool())))
    })
}

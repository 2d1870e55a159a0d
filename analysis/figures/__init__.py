"""The report's figures. In each, `build_*_data` returns a data frame, `draw_*` plots one page of it and
`build_*_charts` adds a caption. `all_charts` lists the figures. They share `chart`, `layout`, `series` and `style`.
"""

"""The page's style sheet.

Every colour is translucent, or is mixed with the colour of the text around it, so one sheet suits any theme.
A media query would not do: a notebook's theme is not the system's.
"""

STYLE = """
.pytile{--line:#8885;--tint:#8881;--dim:color-mix(in srgb,currentColor 68%,transparent);
 --mono:ui-monospace,SFMono-Regular,Menlo,Consolas,"DejaVu Sans Mono",monospace;
 font:13px/1.5 system-ui,-apple-system,"Segoe UI",sans-serif;text-align:left;box-sizing:border-box;width:100%;
 max-width:1040px;margin:4px 0;border:1px solid var(--line);border-radius:8px;overflow:hidden}
.pytile div.pytile-part,.pytile details{padding:9px 14px;margin:0;border-top:1px solid var(--line)}
.pytile summary{display:list-item;cursor:pointer;font-weight:600}
.pytile .pytile-mono{font-family:var(--mono);font-size:12px;overflow-wrap:anywhere}
.pytile .pytile-dim{color:var(--dim);font-weight:400}
.pytile .pytile-head{display:flex;gap:16px;justify-content:space-between;align-items:baseline;padding:10px 14px;
 background:var(--tint)}
.pytile .pytile-head b{font-size:14px}
.pytile .pytile-head>:last-child{white-space:nowrap}
.pytile .pytile-figures{display:flex;flex-wrap:wrap;gap:4px 32px;margin-top:4px}
.pytile .pytile-figures b{display:block;font-size:15px;font-weight:600}
.pytile .pytile-warning{color:color-mix(in srgb,#e8590c 72%,currentColor)}
.pytile .pytile-rows{display:grid;grid-template-columns:auto 1fr;gap:0 14px;margin-top:6px;max-height:340px;
 overflow:auto}
.pytile .pytile-rows>div{padding-bottom:5px}
.pytile .pytile-tiles{display:flex;flex-wrap:wrap;gap:14px 40px;margin:8px 0 6px}
.pytile .pytile-tiles>div{min-width:0}
.pytile .pytile-views{display:flex;gap:14px;align-items:flex-start;margin-top:4px}
.pytile .pytile-grid{display:grid;gap:1px;min-width:0;overflow-x:auto;font:10px/17px var(--mono);text-align:center}
.pytile .pytile-grid>*{font-style:normal;font-weight:400;text-decoration:none;white-space:nowrap}
.pytile .pytile-grid i{border-radius:2px;cursor:default}
.pytile .pytile-grid i:hover{outline:1px solid;outline-offset:-1px}
.pytile .pytile-grid s{color:var(--dim);font-size:9px}
.pytile .pytile-grid u{color:var(--dim);font-size:9px;text-align:right;padding-right:4px}
.pytile .pytile-whole{flex:none;font-size:10px;line-height:18px;width:128px}
.pytile .pytile-whole div{position:relative}
.pytile .pytile-whole img{display:block;width:100%;height:100%;max-width:none;margin:0;background:none;
 image-rendering:pixelated}
.pytile .pytile-whole div span{position:absolute;left:0;top:0;outline:1.5px solid}
.pytile .pytile-key{display:inline-block;min-width:20px;margin-right:1px;border-radius:2px;text-align:center;
 font:10px/15px var(--mono)}
.pytile .pytile-source{margin-top:6px;max-height:480px;overflow:auto;font:12px/1.45 var(--mono);white-space:pre}
.pytile .pytile-source em{display:block;font-style:normal;color:var(--dim);background:var(--tint);min-width:max-content}
.pytile .pytile-k{color:color-mix(in srgb,#b03de0 72%,currentColor)}
.pytile .pytile-t{color:color-mix(in srgb,#0c9d8a 72%,currentColor)}
.pytile .pytile-n{color:color-mix(in srgb,#e8590c 72%,currentColor)}
.pytile .pytile-s{color:color-mix(in srgb,#2f9e44 72%,currentColor)}
.pytile .pytile-f{color:color-mix(in srgb,#1c7ed6 72%,currentColor)}
""".replace("\n", "")

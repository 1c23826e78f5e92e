# Model-written examples, from which asides.py learns what kind of thing a sentence or its opening phrase is.
aside: [Thanks for getting in touch., Glad I could be of use., You're most welcome., Not a problem., Have a wonderful
    stay!, All the best with the move., Fingers crossed for you!, That's a fair point., What a fun thing to ask!,
  I appreciate your patience., I apologise for the confusion., I see what you mean., I can imagine how annoying
    that is., Let me check that for you., 'Here''s what I found:', 'Here is a summary of the article:', 'One moment,
    please.', Good morning!, Hey there!, Cheers!, Goodbye for now., Take care of yourself., Safe journey!, Bon
    appetit!, Congratulations on the new job!, Absolutely., With pleasure., Got it., 'Does that answer your question?',
  'Can I help with anything else?', 'Would you like to know more?', I'm here if anything else comes up., Just
    shout if something is unclear., We look forward to seeing you., It was nice chatting with you., Have fun at
    the show!, Get well soon., Sorry about that., Hope the party goes well!, Happy to clarify., Vielen Dank für
    Ihre Frage., Schönen Tag noch!, Avec plaisir., N'hésitez pas si vous avez d'autres questions., ¡Espero que
    te sirva!, Gracias por escribirnos., ご質問ありがとうございます。, 希望对您有帮助。, The brochure explains, The article reports,
  The notice makes it clear, Our records show, The terms set out, The website points out, It says in the leaflet,
  I read in the manual, I can see from the file, I can confirm, As the instructions put it, Per the contract,
  Under these terms, Looking at the menu, Judging by the report, In line with the rules, Quoting the help page,
  Following the guidelines, From the details provided, The passage tells us, It is written in the handbook, Please
    note, Keep in mind, To answer your question, In short, As I said earlier, Actually, Just so you know, Good
    news, 'No', 'Yes', Laut dem Dokument, D'après le texte, Según el folleto, 'What would you like to do next?',
  'Which one do you mean?', Good to know!, That sounds lovely.]
admission: [The leaflet has nothing on that., That detail isn't included in what I have., This isn't covered by
    the material you sent., The text never says who the owner is., No price is given in the document., Parking
    isn't mentioned anywhere., I see no reference to pets in the rules., 'I searched the page, and found nothing
    about refunds.', I was unable to locate the opening date., I couldn't spot anything about delivery times.,
  I have no way of knowing that from this article., It's impossible to tell from the passage., The answer can't
    be worked out from these notes., The report doesn't go into the causes., The manual is silent about cleaning.,
  The listing does not indicate whether there is a lift., The terms don't spell out what happens after that.,
  The menu doesn't list the allergens., The description omits the weight., None of the passages names the author.,
  Neither document discusses the warranty., There is too little here to answer that., The context lacks the information
    needed to answer., It's unclear from the notice when the work ends., The number of staff is not disclosed.,
  That goes beyond what the notes tell me., I don't have any details on that., I'm not able to verify that., 'I
    have no idea, I''m afraid.', That information is unavailable to me., which the contract doesn't address, because
    the summary gives no figure for it, since the page doesn't name a date, so I can't say for certain, 'I checked,
    but the file holds no answer.', Nothing here suggests how much it costs., The schedule offers no clue as to
    the return time., Whether breakfast is served isn't stated., Dazu steht nichts im Text., Diese Angabe liegt
    mir nicht vor., Le document ne le précise pas., Je ne trouve pas cette information., El texto no lo menciona.,
  No tengo ese dato., その情報は記載されていません。, 文中没有提到这一点。]
claim: [Entry is free., Kids eat free!, Free parking!, Dogs are welcome!, Breakfast is included!, Everyone is
    welcome to join., We are happy to refund you., We'd be glad to deliver it for free., You'll love the heated
    pool., Enjoy a complimentary drink on arrival., Feel free to bring your dog., 'Good luck finding a seat, as
    it is always full.', Please bring your passport., Call us to cancel., Just show your card at the door., Preheat
    the oven., Take it with food., Don't mix it with alcohol., You can pay in cash., You don't need a visa., You
    cannot change your booking., There is no lift., There are no trains on Sundays., There's nothing to pay.,
  No deposit is required., Nothing is kept on our servers., None of the rooms has a balcony., Neither branch opens
    late., Pets aren't allowed., Refunds are not available., Lunch is not provided., Tax isn't included in the
    price., The policy doesn't cover floods., The plan does not include roaming., The hotel doesn't have a gym.,
  The shop does not take cards., The app doesn't show your location., The contract doesn't allow subletting.,
  The rules do not apply to children., The company doesn't give discounts., The course offers no certificate.,
  The train never stops there., The road isn't open in winter., Police could not identify the driver., Doctors
    were unable to find the cause., The minister did not say when he would resign., The study found no link to
    cancer., We can't accept late entries., We don't ship abroad., I have cancelled your order., I have booked
    a table for you., I grew up on a farm., My favourite colour is blue., I think it was founded in Paris., I
    believe it closes early., It's probably made of steel., It is open every day., It tastes sweet., On Tuesdays.,
  In the basement., By the east door., Blue., Marta Lind., Next week., The staff are friendly and helpful., Customers
    praise the service., The food is excellent., It is a popular spot with locals., The battery lasts all day.,
  The river flows north., She won the election., The meeting was postponed., Your parcel is on its way., The document
    must be signed., The report was published in spring., The guide speaks French., The menu changes every week.,
  The article criticises the mayor., The manual comes in the box., Information desks are on every floor., Help
    is available around the clock., Questions are answered within a day., On weekdays, In winter, For members,
  If you pay online, After the first year, Unlike its rivals, Despite the ban, Before you travel, At the main
    branch, With a student card, Founded in Rome, Scientists have proved, The mayor denied, It is not true, Critics
    claim, The law requires, The judge ruled, He admitted, Make sure, Der Eintritt ist frei., Hunde sind nicht
    erlaubt., Es gibt keinen Aufzug., Le musée est fermé le lundi., Nous n'acceptons pas les chèques., No hay
    aparcamiento., El desayuno está incluido., 入場は無料です。, 駐車場はありません。, 周一不开放。, I like jazz a lot., I have never
    been abroad., I used to play tennis at school., I prefer the older model., 'I love it, and use it every day.',
  My sister has one., We went there last summer., I wish I had more time to paint., I'm not much of a cook., I
    don't watch television., 'I haven''t read it, but I saw the film.', I can't stand the cold., It's very exciting.,
  That is a hard job., They are such clever animals., It's worth the money., It is the best of its kind!, Many
    people enjoy it., That would be too expensive., You would like the second one., 'Did you know that it is made
    by hand?', 'Have you tried our new night bus?', Enjoy the free concert!, Have a swim in the lake!, Make yourself
    at home in the lounge., See you on the terrace!, No need to register!, It's safe to drink., Your seat is reserved.,
  A gift is waiting for you!, Wear warm clothes., Come as you are.]
